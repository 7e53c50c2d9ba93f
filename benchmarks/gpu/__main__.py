"""Check and time the GPU path on random weights, and write the results as JSON."""

import argparse
import sys
import time
from importlib.metadata import distributions
from pathlib import Path

import msgspec

from benchmarks.gpu.part import PARTS
from benchmarks.gpu.supervisor import supervise
from focus_export.targets import choose_lowering
from focus_runtime import UnavailableError
from focus_runtime.backends.pytorch import check_torch_gpu
from focus_runtime.bench.machine import find_hardware, find_versions
from focus_runtime.cuda.device import checked, load_driver

LIBRARIES = ("torch", "triton", "transformers", "onnx", "tensorrt", "cuda", "nvidia-cuda")


def main() -> int:
    began, parser = time.monotonic(), argparse.ArgumentParser("benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="FILE.json")
    add("--only", choices=PARTS, action="append", metavar="PART", help=", ".join(PARTS))
    add("--backend", choices=("tensorrt", "cuda", "torch"), help="default: the first installed")
    add("--seconds", type=float, default=570, help="when to stop the parts that are unfinished")
    add("--jobs", type=int, default=len(PARTS), help="parts at a time (default: all)")
    add("--work", type=Path, default=Path("build/benchmarks"), help="needs about 55 GB")
    add("--rehearse", action="store_true", help="tiny models on the CPU, on a double of the GPU")
    arguments = parser.parse_args()
    if arguments.jobs < 1 or (arguments.rehearse and arguments.backend not in (None, "torch")):
        parser.error("--jobs is at least 1, and a rehearsal's backend is torch")
    backend = "torch"
    versions = {x.name: x.version for x in distributions() if x.name.startswith(LIBRARIES)}
    if not arguments.rehearse:
        try:
            check_torch_gpu()  # the peers need it, whatever our backend
        except UnavailableError as error:
            raise SystemExit(f"{error} To try this command on a CPU, add --rehearse.") from None
        backend = arguments.backend or choose_lowering(None, None).backend
        versions["driver"] = str(checked(load_driver().cuDriverGetVersion))
    results = {
        "rehearsal": arguments.rehearse,
        "hardware": msgspec.to_builtins(find_hardware()),
        "backend": backend,
        "versions": find_versions() | dict(sorted(versions.items())),
        "parts": {name: {"status": "not started"} for name in arguments.only or PARTS},
    }
    supervise(results, arguments.out, arguments.work, arguments.jobs, began + arguments.seconds)
    return any(x["status"] not in ("passed", "skipped") for x in results["parts"].values())


if __name__ == "__main__":
    sys.exit(main())
