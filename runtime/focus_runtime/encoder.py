"""The encoder pipeline as users call it: images in, embeddings out."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any, overload

import numpy as np
from PIL import Image

from focus_runtime.backends.encoder import EncoderBackend
from focus_runtime.bundle import Bundle
from focus_runtime.decoding.prompt import check_prompt
from focus_runtime.errors import BatchError, FocusError, ImageError
from focus_runtime.images import ImageLike, name_of, read_image
from focus_runtime.manifest import EncoderManifest, Strategy
from focus_runtime.masking import Masking, checked_keep, masking_for
from focus_runtime.pieces import EncoderLayout, Piece, lay_out
from focus_runtime.prefetch import prefetched
from focus_runtime.preprocessing import Tiles, prepare

GPU_READERS = min(os.cpu_count() or 1, 8)  # a GPU encodes faster than one thread decodes

Images = list[ImageLike] | tuple[ImageLike, ...]


@dataclass(frozen=True, eq=False)
class Result:
    embeddings: Any  # float32 [image tokens, language model width]: NumPy, or DLPack if on_device
    keep: np.ndarray  # bool [tiles, tokens per tile], in row order, CLS first
    grid: tuple[int, int]  # rows and columns of tiles, or of Qwen's patches


class Encoder:
    """A loaded encoder folder. Threads may share one; their runs take turns."""

    def __init__(
        self, manifest: EncoderManifest, backend: EncoderBackend, bundle: Bundle | None = None
    ) -> None:
        self.manifest = manifest
        self.backend = backend
        self.recipe = bundle.require_recipe() if bundle else manifest.recipe

    @overload
    def encode(self, images: ImageLike, **options: Any) -> Result: ...
    @overload
    def encode(self, images: Images, **options: Any) -> list[Result]: ...
    def encode(self, images: Any, **options: Any) -> Any:
        """Encode a path, PIL image or uint8 array. A list gives a list.

        The options are those of `encode_each`. If part of a list cannot be read, the BatchError
        holds the other results.
        """
        many = isinstance(images, list | tuple)
        if not many and options.get("keep") is not None:
            options["keep"] = [options["keep"]]
        results = list(self.encode_each(images if many else [images], **options))
        for result in results:
            if isinstance(result, ImageError):
                raise BatchError(results) if many else result
        return results if many else results[0]

    def encode_each(
        self,
        images: Iterable[ImageLike],
        *,
        ratio: float | None = None,
        strategy: Strategy | None = None,
        invert: bool = False,
        logit_shift: float | None = None,
        keep: np.ndarray | Sequence[np.ndarray] | None = None,
        on_device: bool = False,
    ) -> Iterator[Result | ImageError]:
        """Yield a result or an error for each image in turn, holding one batch at a time.

        The images of a list are read ahead, while the backend runs.

        `ratio` is the share of tokens to hide: 0 gives the unmodified model. `keep` is your own
        mask in place of selection: an array for every image alike, or a list with one for each.
        """
        masking = self.masking(
            strategy=strategy,
            ratio=ratio,
            invert=invert,
            logit_shift=logit_shift,
            own_mask=keep is not None,
        )
        batch: list[Tiles | ImageError] = []
        masks: list[np.ndarray] = []
        tiles = 0
        for image, mask, prepared in self._prepared(images, keep):
            batch.append(prepared)
            if isinstance(prepared, ImageError):
                continue
            tiles += len(prepared.pixels)
            if keep is not None:
                shapes = self.manifest.shapes
                shape = len(prepared.pixels), shapes.tokens_for(prepared.grid)
                masks.append(checked_keep(mask, shape, name_of(image), has_cls=shapes.has_cls))
            if tiles >= self.backend.max_batch:
                yield from self._encode_batch(batch, masking, masks, on_device)
                batch, masks, tiles = [], [], 0
        yield from self._encode_batch(batch, masking, masks, on_device)

    def pieces(self, result: Result, question: str) -> list[Piece]:
        """The text and embeddings that the language model expects, in order."""
        check_prompt(question)
        return lay_out(self.layout, result.grid, result.embeddings.shape[0], question)

    @property
    def layout(self) -> EncoderLayout:
        if self.manifest.layout is None:
            raise FocusError(
                "This folder has no prompt layout. Export it again, from a checkpoint that has "
                "its tokenizer and chat template."
            )
        return self.manifest.layout

    def masking(self, *, own_mask: bool = False, **options: Any) -> Masking:
        """A call's options over the recipe's, if this folder can run them."""
        masking = masking_for(self.recipe, own_mask=own_mask, **options)
        if self.manifest.format_version == 1 and (own_mask or not masking.is_plain):
            raise FocusError(
                "A folder of format 1 takes no keep, invert or logit shift. Export it again."
            )
        return masking

    def prepare(self, image: ImageLike) -> Tiles:
        """The tiles that the encoder sees."""
        picture, shapes = read_image(image), self.manifest.shapes
        try:
            return prepare(picture, self.manifest.preprocessing, shapes.square_size)
        except ImageError as error:
            raise ImageError(f"Cannot use {name_of(image)}: {error}.") from error

    def _prepared(
        self, images: Iterable[ImageLike], keep: object
    ) -> Iterator[tuple[ImageLike, object, Tiles | ImageError]]:
        def attempt(pair: tuple[ImageLike, object]) -> tuple[ImageLike, object, Tiles | ImageError]:
            try:
                return *pair, self.prepare(pair[0])
            except ImageError as error:
                return *pair, error

        # An iterator may be a camera, which reuses its frame and cannot give the next one early.
        if not isinstance(images, Sequence) or len(images) < 2:
            return map(attempt, _paired(images, keep))
        # PIL reads an opened image lazily, which two threads must not do to one at once.
        opened = [id(image) for image in images if isinstance(image, Image.Image)]
        several = self.backend.on_gpu and len(set(opened)) == len(opened)
        return prefetched(attempt, _paired(images, keep), GPU_READERS if several else 1)

    def _encode_batch(
        self,
        batch: Sequence[Tiles | ImageError],
        masking: Masking,
        masks: Sequence[np.ndarray],
        on_device: bool,
    ) -> Iterator[Result | ImageError]:
        if sound := [item for item in batch if isinstance(item, Tiles)]:
            joined = sound[0]
            if len(sound) > 1:  # never for an encoder of any size, whose runs need their grid
                joined = Tiles(np.concatenate([item.pixels for item in sound]), joined.grid)
            selected = np.concatenate(masks) if masks else None
            outputs = self.backend.run(joined, masking, selected, on_device=on_device)
        end = 0
        for item in batch:
            if isinstance(item, ImageError):
                yield item
                continue
            start, end = end, end + len(item.pixels)
            embeddings = outputs.embeddings[start:end]
            yield Result(
                embeddings.reshape(-1, embeddings.shape[-1]), outputs.keep[start:end], item.grid
            )


def _paired(images: Iterable[ImageLike], keep: object) -> Iterator[tuple[ImageLike, object]]:
    if not isinstance(keep, list | tuple):
        return zip(images, repeat(keep))
    listed = list(images)
    if len(listed) != len(keep):
        raise FocusError(f"keep has {len(keep)} masks for {len(listed)} images.")
    return zip(listed, keep, strict=True)
