"""The call that is timed."""

import hashlib
import os
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from focus_runtime.decoding.decoder import Decoder
from focus_runtime.engine import Engine
from focus_runtime.errors import ImageError
from focus_runtime.images import ImageLike, name_of, read_image

QUESTION = "Describe this image."
PROMPT_TOKENS = 64  # for a decoder with no tokenizer


def write_photo(path: Path) -> Path:
    """A VGA JPEG with about a photo's detail."""
    noise = np.random.RandomState(0).randint(256, size=(120, 160, 3), dtype=np.uint8)
    Image.fromarray(noise).resize((640, 480)).save(path, "JPEG", quality=90)
    return path


class Workload:
    """`options` are those of `encode`, or of `generate` with its `prompt`."""

    def __init__(
        self, engine: Engine, images: Sequence[ImageLike], options: dict[str, Any], scratch: Path
    ) -> None:
        self.engine, self._options = engine, {n: x for n, x in options.items() if x is not None}
        digests = hashlib.sha256()
        for image in images:
            pixels = read_image(image)  # a bad one is refused before any timing
            is_file = isinstance(image, str | os.PathLike)  # whose pixels may vary with Pillow
            digests.update(Path(name_of(image)).read_bytes() if is_file else pixels.tobytes())
        self.description = {
            "images": f"{len(images)}, {digests.hexdigest()[:16]}" if images else "drawn",
            **{name: str(value) for name, value in self._options.items()},
        }
        self.images: list[Any] = list(images) or [None]
        if not images and (not isinstance(engine, Decoder) or engine.manifest.image_tokenizer):
            self.images = [write_photo(scratch / "photo.jpg")]

    def run(self, image: Any) -> None:
        if isinstance(self.engine, Decoder):
            self._answers([image])
        else:
            self.engine.encode(image, **self._options)

    def run_list(self, count: int) -> None:
        images = list(islice(cycle(self.images), count))
        if isinstance(self.engine, Decoder):
            # Copies, as an image that is given twice is tokenized once.
            self._answers([x if x is None else read_image(x) for x in images])
            return
        for result in self.engine.encode_each(images, **self._options):
            if isinstance(result, ImageError):
                raise result

    def agreement(self) -> float | None:
        """With exact decoding, if the options ask for fast decoding."""
        exact = {"refresh": 1, "threshold": 1}
        if all(self._options.get(name, 1) == 1 for name in exact):
            return None
        alike = {"stop": False, "seed": self._options.get("seed", 0)}
        fast = self._answers(self.images, **alike)
        return float(np.mean(fast == self._answers(self.images, **alike, **exact)))

    def _answers(self, images: list[Any], **changes: Any) -> np.ndarray:
        """The answers' tokens, end to end."""
        engine, options = self.engine, self._options | changes
        assert isinstance(engine, Decoder)
        prompt = options.pop("prompt", None)
        if engine.manifest.layout or prompt or images[0] is not None:
            answers = engine.generate(images, prompt or QUESTION, **options)
            return np.concatenate([answer.ids for answer in answers])
        mask, length = engine.manifest.mask_id, options.pop("length", 128)
        ids = [*(n % mask for n in range(PROMPT_TOKENS)), *[mask] * length]
        return np.ravel(engine.unmask([ids] * len(images), **options)[:, PROMPT_TOKENS:])
