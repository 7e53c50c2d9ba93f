"""Answers from an encoder's embeddings, whatever language model reads them."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from PIL import Image

from focus_calibration.evaluation.answerer import Answerer, Job, Method, Prompt, Reply
from focus_runtime import Encoder, ImageError
from focus_runtime.manifest import EncoderManifest, Recipe
from focus_runtime.masking import UNMASKED, Masking
from focus_runtime.picture import mask_picture
from focus_runtime.preprocessing import Tiles, prepare

BATCH = 32


class Language(Protocol):
    """A row is one prompt, and a group is the rows that share embeddings."""

    @property
    def identity(self) -> object: ...

    def row(self, image: Image.Image, grid: tuple[int, int], prompt: Prompt) -> Any: ...

    def group(self, embeddings: Any, grid: tuple[int, int], rows: Sequence[Any]) -> Any: ...

    def answer(self, groups: Sequence[Any], most_rows: int) -> Sequence[str | ImageError]: ...


@dataclass(frozen=True)
class Seen:
    embeddings: Any  # [image tokens, width]
    mask: Image.Image | None = None


class EncoderAnswerer(Answerer[Method]):
    description_tokens = 512

    def __init__(self, manifest: EncoderManifest, language: Language, batch: int | None) -> None:
        self._manifest, self._language, self.batch = manifest, language, batch or BATCH

    @abstractmethod
    def _see(
        self, image: Image.Image, tiles: Tiles, methods: Sequence[Method | None]
    ) -> list[Seen]: ...

    def answer(self, jobs: Sequence[Job[Method]]) -> list[Reply[Method] | ImageError]:
        manifest, language, groups = self._manifest, self._language, []
        outcomes: list[dict[Method | None, Image.Image] | ImageError] = []
        for job in jobs:
            try:
                tiles = prepare(job.image, manifest.preprocessing, manifest.shapes.square_size)
                rows = [
                    [language.row(job.image, tiles.grid, x) for x in prompts]
                    for prompts in job.prompts.values()
                ]
            except ImageError as error:
                outcomes.append(error)
                continue
            seen = self._see(job.image, tiles, list(job.prompts))
            groups += [
                language.group(x.embeddings, tiles.grid, some)
                for x, some in zip(seen, rows, strict=True)
            ]
            outcomes.append({m: x.mask for m, x in zip(job.prompts, seen, strict=True) if x.mask})
        # Whole images come, so a batch is a little over its size, and is not worth splitting.
        texts = iter(language.answer(groups, 2 * self.batch))
        return [
            masks
            if isinstance(masks, ImageError)
            else _reply(job, [next(texts) for _ in range(job.size)], masks)
            for job, masks in zip(jobs, outcomes, strict=True)
        ]


class MaskingAnswerer(EncoderAnswerer[Masking]):
    """With an engine, which shares stage 1 between an image's maskings."""

    def __init__(self, engine: Encoder, language: Language, model: str, batch: int | None) -> None:
        super().__init__(engine.manifest, language, batch)
        self._engine = engine
        self.identity = engine.manifest.to_json(), engine.backend.description, language.identity
        self.description = f"{model}, its encoder on {engine.backend.description}"

    def name(self, method: Masking) -> str:
        shift = [] if method.logit_shift is None else [f"logit shift {method.logit_shift:g}"]
        name = selection_name(method, self._manifest.recipe)
        return ", ".join([name, *["inverted"] * method.invert, *shift])

    def _see(
        self, image: Image.Image, tiles: Tiles, methods: Sequence[Masking | None]
    ) -> list[Seen]:
        runs = self._engine.backend.run_each(tiles, [method or UNMASKED for method in methods])
        return [
            Seen(
                outputs.embeddings.reshape(-1, outputs.embeddings.shape[-1]),
                mask_picture(tiles, outputs.keep, self._manifest.shapes) if method else None,
            )
            for method, outputs in zip(methods, runs, strict=True)
        ]


def selection_name(selection: Masking | Recipe, layers: Recipe) -> str:
    return "{} {:g}, source {}-{}, focus {}-{}".format(
        selection.strategy, selection.ratio, *layers.source_layers, *layers.focus_layers
    )


def _reply(
    job: Job[Method], texts: Sequence[str | ImageError], masks: dict[Method | None, Image.Image]
) -> Reply[Method] | ImageError:
    if errors := [text for text in texts if isinstance(text, ImageError)]:
        return errors[0]
    each = map(str, texts)
    return Reply({m: [next(each) for _ in prompts] for m, prompts in job.prompts.items()}, masks)
