"""Encode more images than one machine holds, with Ray Data.

    pip install 'ray[data]'
    python examples/ray_encode.py engine/ photos/ embeddings/ --workers 8 --gpus 1

Every node needs focus-runtime, and the engine folder at the same path. The images and the output
may be on any storage that the nodes share, such as s3://. Set RAY_ADDRESS to use a cluster.
"""

import argparse
import io
import os
import sys
from typing import Any

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")

import numpy as np
import pyarrow as pa
import ray

import focus_runtime

SUFFIXES = ["jpg", "jpeg", "png", "webp", "avif", "tif", "tiff", "bmp", "gif"]
SCHEMA = pa.schema(
    {
        "path": pa.string(),
        "embeddings": pa.large_list(pa.float32()),  # flat: reshape them to `shape`
        "shape": pa.list_(pa.int32()),
        "grid": pa.list_(pa.int32()),
        "error": pa.string(),  # null, unless the image cannot be read
    }
)


class Encode:
    """Each worker loads the engine once."""

    def __init__(self, folder: str, backend: str) -> None:
        self._engine = focus_runtime.load(folder, backend)

    def __call__(self, batch: pa.Table) -> pa.Table:
        # The runtime decodes the files itself, so that orientation and transparency are applied.
        files = [io.BytesIO(data) for data in batch["bytes"].to_pylist()]
        results = self._engine.encode_each(files)
        rows = [
            {"path": path, **_row(x)}
            for path, x in zip(batch["path"].to_pylist(), results, strict=True)
        ]
        return pa.Table.from_pylist(rows, SCHEMA)


def _row(result: focus_runtime.Result | focus_runtime.ImageError) -> dict[str, Any]:
    if isinstance(result, focus_runtime.ImageError):
        return {"error": str(result)}
    embeddings: np.ndarray = result.embeddings
    return {"embeddings": embeddings.ravel(), "shape": embeddings.shape, "grid": result.grid}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine")
    parser.add_argument("images")
    parser.add_argument("out", help="a new folder, for Parquet files")
    parser.add_argument("--workers", type=int, default=1, help="one for each GPU, or each machine")
    parser.add_argument("--gpus", type=float, default=0, help="for each worker")
    parser.add_argument("--backend", default="auto")
    arguments = parser.parse_args()

    images = ray.data.read_binary_files(
        arguments.images, include_paths=True, file_extensions=SUFFIXES
    )
    images.map_batches(
        Encode,
        fn_constructor_args=(os.path.abspath(arguments.engine), arguments.backend),
        batch_size=16,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(size=arguments.workers),
        num_gpus=arguments.gpus,
    ).write_parquet(arguments.out, mode="error")

    rows = ray.data.read_parquet(arguments.out, columns=["path", "error"]).iter_rows()
    failed = [f"{row['path']}: {row['error']}" for row in rows if row["error"]]
    print(*failed, sep="\n", end="\n" * bool(failed), file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
