"""A vision transformer that someone else exported to ONNX."""

import logging
import math
import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import onnx_ir as ir
import torch

import focus_passes as passes
from focus_export import reference
from focus_export.families import ONNX
from focus_export.families.base import Geometry
from focus_export.families.preparation import Inputs, Preparation
from focus_export.onnx_images import image_input, image_processor
from focus_export.repository import fingerprint, loading
from focus_export.sources import EncoderSource, Loaded, refusing
from focus_export.staging import add_method, save_graph
from focus_passes.editing import dims
from focus_runtime import FocusError
from focus_runtime.backends.cpu_decoder import Runner
from focus_runtime.backends.sessions import cpu_session, session_runner
from focus_runtime.backends.stages import Feeds, masking_feeds
from focus_runtime.comparison import FULL, distance
from focus_runtime.manifest import Recipe, Source
from focus_runtime.masking import Masking
from focus_runtime.selection import slots_from_keep

log = logging.getLogger(__name__)


class OnnxFile(EncoderSource):
    OPTIONS = frozenset({"processor", "mean", "std", "output"})
    name, preparation = ONNX, Preparation()

    def __init__(self, file: str, output: str | None = None, **pixels: str) -> None:
        """`pixels` are the options of `image_processor`."""
        self.path = Path(file).expanduser().absolute()
        self.model = str(self.path)
        if not self.path.is_file():
            raise FocusError(f"{file} is not a file. Give the .onnx file itself.")
        with loading(self.path):
            self.graph = ir.load(self.path, format="protobuf")
        pixel_values = image_input(self.graph)
        batch, _, side, _ = dims(pixel_values)
        self.input, self.output = str(pixel_values.name), _output_name(self.graph, output)
        self.batch = batch if isinstance(batch, int) else 1
        self._processor, where = image_processor(self.path, side, **pixels)
        self.options = pixels | where | ({"output": output} if output else {})

        if not isinstance(side, int):
            with loading("the image processor's size"):
                side = msgspec.convert(self.preparation.steps(self._processor)[-1].unit, int)
        with refusing(self.model):
            with loading(self.path):
                self.fingerprint = fingerprint(_weights(self.graph))
                passes.fix_shapes(self.graph, [self.batch, 3, side, side], self.output)
            passes.recognize_attention(self.graph)
            self.geometry = _geometry(self.graph, side)

    def own_processor(self) -> Any:
        return self._processor

    def load(self) -> Loaded:
        return _OnnxEncoder(self)


class _OnnxEncoder(Loaded):
    """Runs on ONNX Runtime: the file itself, and the method's plain form in one graph."""

    def __init__(self, file: OnnxFile) -> None:
        self._file = file
        self._scratch = tempfile.TemporaryDirectory()
        self._plain: dict[Recipe, Runner] = {}
        self.source = Source(file.model, None, file.fingerprint, file.options)

    def __del__(self) -> None:
        self._scratch.cleanup()

    def trace(self) -> ir.Model:
        file, freed = self._file, self._file.graph.clone()
        side = file.geometry.tile_size
        tiles = torch.randn(
            file.batch + 1, 3, side, side, generator=torch.Generator().manual_seed(0)
        )
        expected = np.stack([self.stock({"pixel_values": tile}) for tile in tiles.split(1)])
        try:
            passes.free_batch(freed)
            together = self._runner(freed.clone())({file.input: tiles.numpy()})["embeddings"]
            if together.shape == expected.shape and FULL.admit(distance(together, expected)):
                return freed
        except Exception as error:  # shape inference and ONNX Runtime each raise their own kinds
            log.debug("%s", error)
        if file.batch > 1:
            raise FocusError(f"{file.model} is tied to {file.batch} images. Export it for one.")
        log.info("This graph's layout ties it to one tile at a time, so --max-batch is 1.")
        return file.graph.clone()

    def stock(self, inputs: Inputs) -> torch.Tensor:
        result = self._original(self._feeds(inputs))[self._file.output][0]
        return torch.from_numpy(np.atleast_2d(result))

    def masked(self, inputs: Inputs, recipe: Recipe, masking: Masking) -> reference.Masked:
        file = self._file
        if recipe not in self._plain:
            add_method(plain := file.graph.clone(), file.geometry, recipe)
            self._plain[recipe] = self._runner(plain)

        def run(selected: np.ndarray) -> dict[str, torch.Tensor]:
            feeds = self._feeds(inputs) | masking_feeds(masking, file.batch, len(selected))
            feeds["slots"] = slots_from_keep(np.tile(selected, (file.batch, 1)))
            return {name: torch.from_numpy(x[0]) for name, x in self._plain[recipe](feeds).items()}

        first = run(np.ones(1, bool))
        exact = first["importance"].double(), first["features"].double()
        selected = reference.choose(*exact, masking, file.geometry.has_cls)
        keep = reference.settle(selected, exact[0], masking, file.geometry, 0)
        embeddings = run(selected.numpy())["embeddings"]
        return reference.Masked(first["importance"], first["features"], keep, embeddings)

    @cached_property
    def _original(self) -> Runner:
        with loading(self._file.path):
            return session_runner(cpu_session(self._file.path))

    def _feeds(self, inputs: Inputs) -> Feeds:
        return {self._file.input: inputs["pixel_values"].numpy().repeat(self._file.batch, axis=0)}

    def _runner(self, model: ir.Model) -> Runner:
        passes.lower_opset(model)
        path = Path(tempfile.mkdtemp(dir=self._scratch.name), "graph.onnx")
        save_graph(model, path)
        run, names = session_runner(cpu_session(path)), [str(x.name) for x in model.graph.inputs]
        return lambda feeds: run({name: feeds[name] for name in names})


def _output_name(model: ir.Model, wanted: str | None) -> str:
    names = [str(value.name) for value in model.graph.outputs]
    if not names or wanted not in (None, *names):
        raise FocusError(f"The graph has no output {wanted!r}. Give --output one of {names}.")
    return wanted or names[0]


def _weights(model: ir.Model) -> dict[str, torch.Tensor]:
    tensors = {name: value.const_value for name, value in model.graph.initializers.items()}
    narrow = {ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.INT8, ir.DataType.UINT8}
    for name, tensor in tensors.items():
        if tensor is not None and tensor.dtype in narrow:
            raise ValueError(
                f"{name} is {tensor.dtype}. Export in fp32, and choose --precision here"
            )
    return {
        name: torch.tensor(tensor.numpy())
        for name, tensor in tensors.items()
        if tensor is not None and tensor.dtype == ir.DataType.FLOAT
    }


def _geometry(model: ir.Model, side: int) -> Geometry:
    """The patches are the largest square of tokens. Any others come first, led by CLS."""
    layers = passes.find_layers(model)
    sizes = {tuple(dims(layer.output)[1:]) for layer in layers}
    output = dims(model.graph.outputs[0])
    if len(sizes) != 1 or len(output) != 3:
        raise FocusError(
            "The method needs layers that all have the same tokens and width, and an output that "
            "is [images, tokens, width] or [images, width]. This graph's layers are "
            f"{sorted(sizes)}, and its output is {output}."
        )
    ((tokens, width),) = sizes
    across = math.isqrt(tokens)
    patch, others = side // across, tokens - across**2
    if not patch or side // patch != across:
        raise FocusError(f"{tokens} tokens are not a square grid of patches on {side} px.")
    return Geometry(len(layers), len(layers), side, patch, width, others > 0, max(others - 1, 0))
