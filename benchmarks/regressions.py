"""Whether `focus-run bench --baseline` catches a 15% slowdown, and passes an unchanged engine."""

import json
import subprocess
import sys

from benchmarks.common import export, parser, row

# The command, with every call kept busy for a share of its own time.
SLOWED = """
import sys, time
from focus_runtime import Encoder
from focus_runtime.cli import main

share, encode = float(sys.argv.pop(1)), Encoder.encode

def slowed(*arguments, **options):
    start = time.perf_counter()
    result = encode(*arguments, **options)
    end = start + (1 + share) * (time.perf_counter() - start)
    while time.perf_counter() < end:
        pass
    return result

Encoder.encode = slowed
sys.exit(main())
"""


def bench(share: float, *arguments: object) -> tuple[int, dict]:
    command = [sys.executable, "-c", SLOWED, str(share), "bench", "--json", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True)
    return done.returncode, json.loads(done.stdout)


def main() -> None:
    options = parser(__doc__, families=False)
    options.add_argument("--trials", type=int, default=8)
    arguments = options.parse_args()
    folder = export("smolvlm", arguments.work, "--target", "cpu", "--max-tiles", "1")[0]
    baseline = arguments.work / "baseline.json"
    baseline.unlink(missing_ok=True)
    row("slowed by", "exit status", "measured")
    for trial in range(arguments.trials):
        if trial % 2 == 0:  # a baseline has its own luck
            bench(0, folder, "--save", baseline)
        for share in (0, 0.15):
            status, report = bench(share, folder, "--baseline", baseline)
            row(f"{share:.0%}", status, f"{report['baseline']['ratio'] - 1:+.1%}")


if __name__ == "__main__":
    main()
