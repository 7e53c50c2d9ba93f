"""One image's answer from the checkpoint's own language model, with the method and without."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from focus_calibration.evaluation.answerer import Job, Prompt
from focus_export.answerers import EngineAnswerer
from focus_export.language_model import LanguageModel
from focus_runtime import ImageError, load
from focus_runtime.folder import open_folder
from focus_runtime.images import read_image
from focus_runtime.manifest import EncoderManifest
from focus_runtime.masking import masking_for


@dataclass(frozen=True)
class Answers:
    ratio: float
    masked: str
    unmasked: str

    def __str__(self) -> str:
        return (
            f"Without masking:\n{self.unmasked}\n\n"
            f"With focus masking (ratio {self.ratio}):\n{self.masked}"
        )


def describe(
    folder: Path,
    image: Path,
    prompt: str,
    *,
    max_new_tokens: int,
    model: str | None = None,
    backend: str = "auto",
    **options: Any,
) -> Answers:
    """Greedy answers. `options` are those of `masking_for`."""
    picture, opened = read_image(image), open_folder(folder, EncoderManifest)
    masking_for(opened.manifest.recipe, **options)  # a mistake is refused before any long work
    language, engine = LanguageModel(opened, model), load(opened, backend)
    masking = engine.masking(**options)
    job = Job(picture, dict.fromkeys((masking, None), (Prompt(prompt, max_new_tokens),)))
    (reply,) = EngineAnswerer(engine, language).answer([job])
    if isinstance(reply, ImageError):
        raise ImageError(f"Cannot describe {image}. {reply}")
    return Answers(masking.ratio, reply.answers[masking][0], reply.answers[None][0])
