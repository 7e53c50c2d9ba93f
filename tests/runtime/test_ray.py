"""The Ray Data example, on a cluster of this machine alone."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from focus_runtime import load
from tests.support.pictures import picture, relative_error

EXAMPLE = Path(__file__).parents[2] / "examples/ray_encode.py"
# Loopback only, and with a core to spare for reading whatever the machine has.
START = f"""
import runpy, ray
ray.init("local", num_cpus=3, include_dashboard=False, object_store_memory=200_000_000)
runpy.run_path({str(EXAMPLE)!r}, run_name="__main__")
"""
LOCAL = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


def test_it_gives_what_encode_gives_and_names_what_it_cannot_read(exported, tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    (photos := tmp_path / "photos").mkdir()
    for number in range(20):
        picture(60 + 9 * number, 100, number).save(photos / f"{number}.PNG")
    (photos / "empty.jpg").touch()
    arguments = [
        exported("smolvlm"),
        photos,
        tmp_path / "out",
        "--workers=2",
        "--backend=onnxruntime",
    ]
    done = subprocess.run(
        [sys.executable, "-c", START, *arguments],
        env=os.environ | LOCAL,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 1 and "empty.jpg: Cannot read the image: it is empty" in done.stderr
    rows = [row for row in parquet.read_table(tmp_path / "out").to_pylist() if not row["error"]]
    assert len({row["path"] for row in rows}) == len(rows) == 20
    engine = load(exported("smolvlm"), "onnxruntime")
    for row in rows:
        expected = engine.encode(row["path"])
        assert tuple(row["grid"]) == expected.grid
        assert (
            relative_error(np.reshape(row["embeddings"], row["shape"]), expected.embeddings) < 1e-5
        )
