"""Put an engine in place of a loaded transformers model's vision tower and projector."""

import functools
import inspect
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from transformers.modeling_outputs import BaseModelOutputWithPooling

from focus_export.checkpoint import Checkpoint
from focus_export.families import ONNX
from focus_export.families.preparation import Inputs
from focus_export.opening import source_of
from focus_export.sources import normalisation
from focus_runtime import Encoder, FocusError, load
from focus_runtime.folder import open_folder
from focus_runtime.manifest import EncoderManifest
from focus_runtime.preprocessing import Tiles

STRAY = 2  # levels past 0 or 255 that half precision can explain
FIXED = ("vision_feature_layer", "vision_feature_select_strategy")


def attach(model: Any, engine: Encoder | str | os.PathLike[str], **options: Any) -> "Bridge":
    """From now on `model` sees images through `engine`, a loaded one or a folder.

    `options` are `ratio`, `strategy`, `invert` and `logit_shift`.
    """
    if not isinstance(engine, Encoder):
        if not isinstance(engine, str | os.PathLike):
            raise FocusError(f"attach takes an encoder or its folder, not {type(engine).__name__}.")
        return Bridge(model, load(open_folder(engine, EncoderManifest)), **options)
    return Bridge(model, engine, **options)


class Bridge:
    clips = False  # whether pixels past black or white are clipped, and not refused

    def __init__(self, model: Any, engine: Encoder, **options: Any) -> None:
        self.engine, manifest = engine, engine.manifest
        self.configure(**options)
        if manifest.family == ONNX or not hasattr(model, "get_image_features"):
            raise FocusError(
                "attach takes a model of AutoModelForImageTextToText, or a pipeline's `.model`, "
                "and an engine that was exported from its checkpoint."
            )
        self._base = model.base_model
        checkpoint = source_of(manifest, model.name_or_path)
        assert isinstance(checkpoint, Checkpoint)
        checkpoint.check_is(manifest.source, checkpoint.fingerprint())
        self._family, self._processor = checkpoint.family, checkpoint.image_processor()
        self._offset, self._scale = (
            torch.tensor(x).float() for x in normalisation(self._processor)
        )
        stock = type(self._base).get_image_features.__get__(self._base)
        signature = inspect.signature(stock)

        @functools.wraps(stock)  # `generate` chooses what to pass by the signature
        def get_image_features(*given: Any, **named: Any) -> BaseModelOutputWithPooling:
            return self._features(signature.bind(*given, **named).arguments)

        self._base.get_image_features = get_image_features

    def configure(self, **options: Any) -> None:
        """The options for the calls that follow. `ratio=0` is the unmodified model."""
        self.masking = self.engine.masking(**options)

    def detach(self) -> None:
        """Back to the model's own tower."""
        vars(self._base).pop("get_image_features", None)

    def _features(self, arguments: Mapping[str, Any]) -> BaseModelOutputWithPooling:
        base = self._base
        for name in FIXED:
            if arguments.get(name) not in (None, getattr(base.config, name, None)):
                raise FocusError(
                    f"{name} is fixed in the engine, as the checkpoint's config has it."
                )
        entries = [self._tiles(entry) for entry in self._family.entries(arguments)]
        like = base.get_input_embeddings().weight
        features = [torch.from_numpy(x).flatten(0, 1).to(like) for x in self._encode(entries)]
        return BaseModelOutputWithPooling(pooler_output=self._family.pooled(features))

    def _tiles(self, entry: Inputs) -> Tiles:
        """The engine normalises for itself, so the processor's work is undone."""
        shapes, pixels = self.engine.manifest.shapes, entry["pixel_values"].detach().float().cpu()
        squares, grid = self._family.squares(self._processor, entry | {"pixel_values": pixels})
        if squares.shape[-3:] != (shapes.square_size, shapes.square_size, 3):
            raise FocusError(
                f"The engine takes tiles of {shapes.square_size} px, not pixel_values "
                f"{list(pixels.shape)}. Use the checkpoint's own processor."
            )
        if shapes.tokens_for(grid) > shapes.tokens:
            raise FocusError(
                f"This image is above the engine's {self.engine.manifest.max_pixels} pixels. Give "
                "the processor that max_pixels, or export with a larger --max-pixels."
            )
        levels = squares / self._scale + self._offset
        if not self.clips and not ((levels >= -STRAY) & (levels <= 255 + STRAY)).all():
            raise FocusError(
                "These pixel_values lie outside those of any image, and the engine takes 8-bit "
                "pixels. Use the checkpoint's own processor, or for added noise set "
                "`bridge.clips = True`."
            )
        return Tiles(levels.round().clamp(0, 255).byte().numpy(), grid)

    def _encode(self, entries: Sequence[Tiles]) -> list[np.ndarray]:
        run = self.engine.backend.run
        if self.engine.manifest.shapes.any_size:  # a run has one grid
            return [run(tiles, self.masking).embeddings for tiles in entries]
        joined = run(Tiles(np.concatenate([x.pixels for x in entries]), (1, 1)), self.masking)
        return np.split(joined.embeddings, np.cumsum([len(x.pixels) for x in entries])[:-1])
