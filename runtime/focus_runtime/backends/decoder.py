"""The decoder pipeline's one interface over every backend: named tensors, and graphs to run."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from focus_runtime.backends.base import Backend, TensorShapes, tensor_type
from focus_runtime.decoding.tensors import Sizes, cache_names, graph_ports, tensor_shapes
from focus_runtime.errors import FocusError, MismatchError
from focus_runtime.manifest import DECODER, IMAGE_TOKENIZER, DecoderManifest, DecoderShapes


class DecoderBackend(Backend, ABC):
    """Tensors stay where the graphs run until they are read. Use inside `with backend.turn()`."""

    row_multiple = 1  # a step's rows are rounded up to this

    def __init__(
        self, manifest: DecoderManifest, library: str, device: str, precision: str, max_batch: int
    ) -> None:
        super().__init__(manifest, library, device, precision, max_batch)
        self.manifest = manifest
        self.ports = {graph: graph_ports(manifest, graph) for graph in manifest.graphs}

    @contextmanager
    def turn(self) -> Iterator[None]:
        with self._lock:
            yield

    def write(self, **tensors: Any) -> None:
        for name, values in tensors.items():
            self._write(name, np.ascontiguousarray(values, tensor_type(name)))

    def run(self, graph: str, sizes: Sizes) -> None:
        """A tensor with more rows than `sizes` gives its first ones. `next_x` then replaces `x`."""
        self._run(graph, tensor_shapes(self.manifest, graph, sizes))
        self._ended(graph.removesuffix(".onnx").replace("_", " "))

    def swap_cache(self) -> None:
        """What a step recorded becomes the cache. A second swap gives its memory back."""
        for cache, recorded in cache_names(self.manifest.shapes.layers).items():
            self._swap(cache, recorded)

    @abstractmethod
    def _swap(self, cache: str, recorded: str) -> None: ...

    @abstractmethod
    def read(self, name: str) -> np.ndarray:
        """A copy that the caller owns."""

    @abstractmethod
    def _write(self, name: str, array: np.ndarray) -> None: ...

    @abstractmethod
    def _run(self, graph: str, shapes: TensorShapes) -> None: ...

    def read_finite(self, name: str) -> np.ndarray:
        if not np.isfinite(array := self.read(name)).all():
            raise MismatchError(
                f"The decoder's result is not finite in {self.precision}. Lower the strength or "
                "the guidance, or export with a wider --precision."
            )
        return array

    def check_rows(self, rows: int) -> None:
        if rows > (most := self.manifest.shapes.max_block):
            raise FocusError(f"A block holds up to {most} masks, not {rows}. Use a smaller block.")

    def start(self, inputs: dict[str, np.ndarray]) -> Sizes:
        """Write what `decoder_inputs` gave. The sizes are those of an exact step."""
        self.write(**inputs)
        batch, length = inputs["ids"].shape
        return Sizes(batch, length, len(inputs["rows"]), len(inputs["guidance"]), length)

    def forward(
        self, sequences: Sequence[np.ndarray], rows: Sequence[np.ndarray], shift: np.ndarray
    ) -> None:
        """One pass, in which every mask is part of the answer."""
        answers = [ids == self.manifest.mask_id for ids in sequences]
        inputs = decoder_inputs(self.manifest.shapes, sequences, answers, rows, shift)
        self.run(DECODER, self.start(inputs))

    def tokenize(self, pixels: np.ndarray) -> None:
        self._ended("preprocessing")
        self.write(pixels=pixels)
        self.run(IMAGE_TOKENIZER, Sizes(height=pixels.shape[0], width=pixels.shape[1]))


def decoder_inputs(
    shapes: DecoderShapes,
    sequences: Sequence[np.ndarray],
    answers: Sequence[np.ndarray],
    rows: Sequence[np.ndarray],
    shift: np.ndarray,
    guidance: float = 0,
) -> dict[str, np.ndarray]:
    """Those of an exact step. Padding goes on the right."""
    ids, weights = padded(sequences, 0), [guidance + 1, -guidance] if guidance else [1]
    unused = np.zeros((len(weights) * len(ids), shapes.heads, 1, shapes.head_size), np.float32)
    return {
        "ids": ids,
        "present": padded([np.ones(len(ids)) for ids in sequences], 0).astype(bool),
        "answer": padded(answers, 0).astype(bool),
        "rows": np.ascontiguousarray(padded(rows, -1).T),
        "shift": shift,
        "guidance": np.array(weights, np.float32),
        "start": np.zeros(len(ids), np.int32),
        "fresh": np.arange(ids.shape[1], dtype=np.int32),
        "record": np.zeros(1, np.int32),
        **dict.fromkeys(cache_names(shapes.layers), unused),
    }


def padded(rows: Sequence[Any], fill: int) -> np.ndarray:
    table = np.full((len(rows), max(map(len, rows))), fill, np.int32)
    for target, row in zip(table, rows, strict=True):
        target[: len(row)] = row
    return table
