"""The speed tables of docs/performance.md, in one run: every encoder, then the decoder."""

import subprocess
import sys

for name in ("speed", "decoding"):
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *sys.argv[1:]], check=True)
