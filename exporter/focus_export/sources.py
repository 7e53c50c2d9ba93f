"""What an encoder is exported from: a checkpoint, or a graph that someone else exported."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgspec
import numpy as np
import onnx_ir as ir
from torch import Tensor

from focus_export.families.base import Geometry
from focus_export.families.preparation import Inputs, Preparation
from focus_export.reference import Masked
from focus_passes import PassError, take_pixels
from focus_passes.editing import dims
from focus_runtime import FocusError
from focus_runtime.backends.stages import window_count
from focus_runtime.manifest import AnySize, Recipe, Shapes, Source
from focus_runtime.masking import Masking
from focus_runtime.preprocessing import Area, Preprocessing

DEFAULT_BATCH = 8


class Loaded(ABC):
    """A source's weights, in fp32."""

    source: Source

    @abstractmethod
    def trace(self) -> ir.Model:
        """A plain graph from normalised pixels to `embeddings`, which shares the weights."""

    @abstractmethod
    def stock(self, inputs: Inputs) -> Tensor:
        """One tile's embeddings, from the model as it was given."""

    @abstractmethod
    def masked(self, inputs: Inputs, recipe: Recipe, masking: Masking) -> Masked: ...

    def graph(self, processor: Any) -> ir.Model:
        """The trace, taking uint8 `pixels`."""
        take_pixels(graph := self.trace(), *normalisation(processor))
        return graph


class EncoderSource(ABC):
    """What is known before any weights are fetched."""

    name: str  # of the family
    model: str
    preparation: Preparation
    geometry: Geometry

    @abstractmethod
    def load(self) -> Loaded: ...

    @abstractmethod
    def own_processor(self) -> Any:
        """transformers' Pillow processor."""

    def image_processor(self, max_tiles: int | None = None, max_pixels: int | None = None) -> Any:
        processor = self.own_processor()
        normalisation(processor)  # a fault is refused before any weights are fetched
        if max_tiles is not None:
            self.preparation.limit_tiles(processor, max_tiles)
        if max_pixels is not None:
            self.preparation.limit_pixels(processor, max_pixels)
        return processor

    def preprocessing(self, processor: Any) -> Preprocessing:
        side = self.geometry.tile_size
        refusal = FocusError(
            f"The image processor of {self.model} does not give whole-number sizes that make the "
            f"{side} px tiles of its encoder. Check its preprocessor_config.json."
        )
        try:
            given = Preprocessing(self.preparation.steps(processor), int(processor.resample))
            preprocessing = msgspec.convert(msgspec.to_builtins(given), Preprocessing)  # validates
        except (msgspec.ValidationError, ValueError, TypeError) as error:
            raise refusal from error
        if not processor.do_resize or preprocessing.steps[-1].unit != side:
            raise refusal
        return preprocessing

    def shapes(
        self, graph: ir.Model, preprocessing: Preprocessing, max_batch: int | None = None
    ) -> Shapes:
        geometry, last = self.geometry, preprocessing.steps[-1]
        tiles = dims(graph.graph.inputs[0])[0]
        _, output_tokens, output_width = dims(graph.graph.outputs[0])
        any_size = _any_size(last, geometry) if isinstance(last, Area) else None
        usual_batch = max(preprocessing.most_tiles(geometry.tile_size), DEFAULT_BATCH)
        return Shapes(
            tile_size=geometry.tile_size,
            patch_size=geometry.patch_size,
            has_cls=geometry.has_cls,
            width=geometry.width,
            output_tokens=1 if any_size else output_tokens,
            output_width=output_width,
            max_batch=1 if tiles == 1 else max_batch or usual_batch,
            registers=geometry.registers,
            any_size=any_size,
        )


def normalisation(processor: Any) -> tuple[np.ndarray, np.ndarray]:
    """What to subtract from a level of 255, and then to multiply it by."""
    rescale = processor.rescale_factor if processor.do_rescale else 1.0
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    with suppress(TypeError, ValueError), np.errstate(all="ignore"):
        terms = np.array(mean, float) / rescale, rescale / np.array(std, float)
        if all(term.size in (1, 3) and np.isfinite(term).all() for term in terms):
            return terms
    raise FocusError(
        "The image processor has no usable image_mean, image_std or rescale_factor. Check its "
        "preprocessor_config.json."
    )


def _any_size(area: Area, geometry: Geometry) -> AnySize:
    patch, window = geometry.patch_size, geometry.window
    grids = [(height // patch, width // patch) for width, height in area.largest_sizes()]
    return AnySize(window, max(map(math.prod, grids)), max(window_count(x, window) for x in grids))


@contextmanager
def refusing(model: str) -> Iterator[None]:
    """A graph that the passes refuse is the user's to hear of."""
    try:
        yield
    except PassError as error:
        raise FocusError(f"Cannot apply the method to {model}. {error}.") from error
