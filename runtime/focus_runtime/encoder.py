"""The encoder pipeline as users call it: images in, embeddings out."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np

from focus_runtime.backends.encoder import EncoderBackend
from focus_runtime.bundle import Bundle
from focus_runtime.errors import BatchError, ImageError
from focus_runtime.images import ImageLike, name_of, read_image
from focus_runtime.manifest import EncoderManifest
from focus_runtime.preprocessing import Tiles, prepare
from focus_runtime.selection import keep_from_slots, kept_count


@dataclass(frozen=True, eq=False)
class Result:
    embeddings: Any  # float32 [image tokens, language model width]: NumPy, or DLPack if on_device
    keep: np.ndarray  # bool [tiles, tokens per tile], in row order, CLS first
    grid: tuple[int, int]  # rows and columns of tiles; an overview follows if there are several


class Encoder:
    """A loaded encoder folder. Threads may share one; their runs take turns."""

    def __init__(
        self, manifest: EncoderManifest, backend: EncoderBackend, bundle: Bundle | None = None
    ) -> None:
        self.manifest = manifest
        self.backend = backend
        self.ratio = (bundle.require_recipe() if bundle else manifest.recipe).ratio

    @overload
    def encode(
        self, images: ImageLike, *, ratio: float | None = None, on_device: bool = False
    ) -> Result: ...
    @overload
    def encode(
        self,
        images: list[ImageLike] | tuple[ImageLike, ...],
        *,
        ratio: float | None = None,
        on_device: bool = False,
    ) -> list[Result]: ...
    def encode(self, images: Any, *, ratio: float | None = None, on_device: bool = False) -> Any:
        """Encode a path, PIL image or uint8 array. A list gives a list.

        `ratio` is the share of tokens to hide: 0 gives the unmodified model. If part of a list
        cannot be read, the BatchError holds the other results.
        """
        many = isinstance(images, list | tuple)
        results = list(
            self.encode_each(images if many else [images], ratio=ratio, on_device=on_device)
        )
        for result in results:
            if isinstance(result, ImageError):
                raise BatchError(results) if many else result
        return results if many else results[0]

    def encode_each(
        self, images: Iterable[ImageLike], *, ratio: float | None = None, on_device: bool = False
    ) -> Iterator[Result | ImageError]:
        """Yield a result or an error for each image in turn, holding one batch at a time."""
        ratio = self.ratio if ratio is None else ratio
        count = kept_count(ratio, self.manifest.shapes.tokens)
        batch: list[Tiles | ImageError] = []
        tiles = 0
        for image in images:
            try:
                batch.append(prepared := self.prepare(image))
                tiles += len(prepared.pixels)
            except ImageError as error:
                batch.append(error)
            if tiles >= self.backend.max_batch:
                yield from self._encode_batch(batch, count, on_device)
                batch, tiles = [], 0
        yield from self._encode_batch(batch, count, on_device)

    def prepare(self, image: ImageLike) -> Tiles:
        """The tiles that the encoder sees."""
        picture, manifest = read_image(image), self.manifest
        try:
            return prepare(picture, manifest.preprocessing, manifest.shapes.tile_size)
        except ImageError as error:
            raise ImageError(f"Cannot use {name_of(image)}: {error}.") from error

    def _encode_batch(
        self, batch: Sequence[Tiles | ImageError], count: int, on_device: bool
    ) -> Iterator[Result | ImageError]:
        shapes = self.manifest.shapes
        if pixels := [item.pixels for item in batch if isinstance(item, Tiles)]:
            joined = pixels[0] if len(pixels) == 1 else np.concatenate(pixels)
            outputs = self.backend.run(joined, count, on_device=on_device)
        end = 0
        for item in batch:
            if isinstance(item, ImageError):
                yield item
                continue
            start, end = end, end + len(item.pixels)
            yield Result(
                outputs.embeddings[start:end].reshape(-1, shapes.output_width),
                keep_from_slots(outputs.slots[start:end], shapes.tokens),
                item.grid,
            )
