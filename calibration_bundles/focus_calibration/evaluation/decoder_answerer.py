"""Answers from a diffusion decoder's engine, with a bundle's shifts or with none."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from focus_calibration.evaluation.answerer import Answerer, Job, Reply
from focus_runtime import BatchError, Decoder, ImageError
from focus_runtime.bundle import Uvc


class DecoderAnswerer(Answerer[Uvc]):
    description_tokens = 128

    def __init__(self, engine: Decoder, **sampling: Any) -> None:
        """`sampling` is for `generate`."""
        self._engine, self._sampling = engine, sampling
        self.identity = (
            engine.manifest.to_json(),
            engine.backend.description,
            sorted(sampling.items()),
        )
        self.description = f"{engine.manifest.source.model} on {engine.backend.description}"
        self.batch = engine.backend.max_batch

    def name(self, method: Uvc) -> str:
        heads = max(len(scale.heads) for scale in method.scales)
        return f"{heads} heads, strength {method.strength:g}"

    def answer(self, jobs: Sequence[Job[Uvc]]) -> list[Reply[Uvc] | ImageError]:
        """A run has one method and one length, and takes every job's prompts that fit it."""
        found = {}
        errors: dict[int, ImageError] = {}
        for method in dict.fromkeys(method for job in jobs for method in job.prompts):
            self._engine.uvc = method or self._engine.uvc
            asked = [
                (n, prompt) for n, job in enumerate(jobs) for prompt in job.prompts.get(method, ())
            ]
            asked.sort(key=lambda pair: pair[1].max_tokens)
            for length, group in groupby(asked, lambda pair: pair[1].max_tokens):
                run = list(group)
                images, texts = [jobs[n].image for n, _ in run], [prompt.text for _, prompt in run]
                options: dict[str, Any] = self._sampling | {
                    "length": length,
                    "strength": None if method else 0,
                }
                try:
                    results = self._engine.generate(images, texts, **options)
                except BatchError as error:
                    results = error.results
                for (n, prompt), result in zip(run, results, strict=True):
                    if isinstance(result, ImageError):
                        errors[n] = result
                    else:
                        found[n, method, prompt] = result.text
        return [
            errors.get(n)
            or Reply({m: [found[n, m, x] for x in prompts] for m, prompts in job.prompts.items()})
            for n, job in enumerate(jobs)
        ]
