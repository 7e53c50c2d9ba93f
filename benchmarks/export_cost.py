"""Time and peak memory of each export, verification included, and the runtime's start-up."""

import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.common import ENCODERS, export, parser, row


def seconds(setup: str, statement: str) -> float:
    """The median over fresh processes."""
    code = f"import time; {setup}; t = time.perf_counter(); {statement}"
    command = [sys.executable, "-c", f"{code}; print(time.perf_counter() - t)"]
    return statistics.median(float(subprocess.check_output(command)) for _ in range(3))


def main() -> None:
    arguments = parser(__doc__).parse_args()
    row("import focus_runtime", f"{seconds('pass', 'import focus_runtime'):.2f} s")
    for family in arguments.family or ENCODERS:
        for target in ("cpu", "tensorrt"):
            folder, elapsed, peak = export(family, arguments.work, "--target", target)
            row(family, f"export --target {target}", f"{elapsed:.0f} s", f"{peak:.2f} GB")
            if target == "cpu":
                load = seconds("import focus_runtime", f"focus_runtime.load({str(folder)!r})")
                row(family, "load", f"{load:.2f} s")
                photo, out = min(arguments.photos.glob("*.jpg")), arguments.work / "photo.npz"
                command = [str(Path(sys.executable).with_name("focus-run")), "encode"]
                command += [str(folder), str(photo), "--out", str(out)]
                run = f"subprocess.run({command}, check=True, capture_output=True)"
                row(family, "focus-run encode", f"{seconds('import subprocess', run):.1f} s")


if __name__ == "__main__":
    main()
