"""Put questions to a model in batches, asking each only once, however often it is run."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic

from tqdm import tqdm

from focus_calibration.evaluation.answerer import Answerer, Job, Method, Prompt
from focus_calibration.evaluation.journal import Entry, Journal, key_of
from focus_calibration.evaluation.report import thumbnail
from focus_calibration.scoring.benchmark import Question
from focus_runtime import ImageError
from focus_runtime.files import replacing
from focus_runtime.folder import record
from focus_runtime.images import read_image

log = logging.getLogger(__name__)

YES_NO_TOKENS = 32


@dataclass(frozen=True)
class _Pending(Generic[Method]):
    image: str
    job: Job[Method]


class Examiner(Generic[Method]):
    def __init__(
        self,
        answerer: Answerer[Method],
        journal: Journal,
        files: Mapping[str, Path],
        *,
        max_tokens: int | None = None,
        suffix: str = "",
        masks: Path | None = None,
    ) -> None:
        """`suffix` follows each yes-or-no question. The pictures of masks go to `masks`."""
        self.answerer, self._journal, self.files = answerer, journal, files
        self._max_tokens, self._suffix, self._masks = max_tokens, suffix, masks
        self._saved = set(journal.entries)
        self._digests: dict[str, str] = {}
        self._methods: dict[Method | None, str] = {}
        self._used: dict[str, float] = {}
        self.failures: dict[str, str] = {}  # by image

    def ask(
        self,
        groups: Mapping[str, Sequence[Question]],
        methods: Sequence[Method | None],
        title: str = "Answering",
        is_late: Callable[[int], bool] = lambda _: False,
    ) -> list[str]:
        """`groups` are by image. Returns the images reached before a batch would end too late."""
        reached: list[str] = []
        batch: list[_Pending[Method]] = []
        total = sum(map(len, groups.values()))
        with tqdm(desc=title, total=total * len(methods), unit="answer", mininterval=2) as progress:
            waiting = 0
            for image, questions in groups.items():
                if job := self._job(image, questions, methods):
                    if is_late(job.size + sum(each.job.size for each in batch)):
                        break
                    batch.append(_Pending(image, job))
                reached.append(image)
                waiting += len(questions) * len(methods)
                if not batch or sum(each.job.size for each in batch) >= self.answerer.batch:
                    self._run(batch)
                    progress.update(waiting)
                    batch, waiting = [], 0
            self._run(batch)
            progress.update(waiting)
        return reached

    def answers(self, questions: Sequence[Question], method: Method | None) -> dict[str, str]:
        """Those that there are, by id."""
        entries = self._journal.entries
        keys = {
            q.id: self._key(q.image, method, self._prompt(q))
            for q in questions
            if q.image in self._digests
        }
        return {name: entries[key].answer for name, key in keys.items() if key in entries}

    def mask(self, image: str, method: Method | None) -> Path | None:
        if self._masks is None or image not in self._digests:
            return None
        return self._masks / f"{self._key(image, method, None)}.jpg"

    @property
    def seconds_an_answer(self) -> float:
        return sum(self._used.values()) / max(len(self._used), 1)

    @property
    def reused(self) -> list[float]:
        """The seconds that each answer from an earlier run took then."""
        return [seconds for key, seconds in self._used.items() if key in self._saved]

    def _prompt(self, question: Question) -> Prompt:
        if question.label is None:
            return Prompt(question.text, self._max_tokens or self.answerer.description_tokens)
        text = f"{question.text} {self._suffix}".strip()
        return Prompt(text, self._max_tokens or YES_NO_TOKENS, one_sentence=True)

    def _key(self, image: str, method: Method | None, prompt: Prompt | None) -> str:
        if method not in self._methods:
            self._methods[method] = key_of(self.answerer.identity, method)
        return key_of(self._methods[method], self._digests[image], prompt)

    def _job(
        self, image: str, questions: Sequence[Question], methods: Sequence[Method | None]
    ) -> Job[Method] | None:
        """What has not been answered yet."""
        if image in self.failures:
            return None
        try:
            if image not in self.files:
                raise ImageError(f"There is no image {image} in the folder.")
            if image not in self._digests:
                self._digests[image] = record(self.files[image]).sha256
            lacking: dict[Method | None, list[Prompt]] = {}
            for method in methods:
                for prompt in dict.fromkeys(map(self._prompt, questions)):
                    if entry := self._journal.entries.get(self._key(image, method, prompt)):
                        self._used[entry.key] = entry.seconds
                    else:
                        lacking.setdefault(method, []).append(prompt)
            return Job(read_image(self.files[image]), lacking) if lacking else None
        except (ImageError, OSError) as error:
            self._fail(image, str(error))
            return None

    def _run(self, batch: Sequence[_Pending[Method]]) -> None:
        if not batch:
            return
        start = time.monotonic()
        replies = self.answerer.answer([each.job for each in batch])
        seconds = round((time.monotonic() - start) / sum(each.job.size for each in batch), 4)
        entries = []
        for each, reply in zip(batch, replies, strict=True):
            if isinstance(reply, ImageError):
                self._fail(each.image, f"Cannot use {self.files[each.image]}: {reply}")
                continue
            for method, prompts in each.job.prompts.items():
                if method in reply.masks and (path := self.mask(each.image, method)):
                    path.parent.mkdir(exist_ok=True)
                    with replacing(path) as partial:
                        partial.write_bytes(thumbnail(reply.masks[method]))
                name = "off" if method is None else self.answerer.name(method)
                entries += [
                    Entry(
                        self._key(each.image, method, prompt),
                        each.image,
                        name,
                        prompt.text,
                        text,
                        seconds,
                    )
                    for prompt, text in zip(prompts, reply.answers[method], strict=True)
                ]
        self._journal.add(entries)
        self._used |= {entry.key: entry.seconds for entry in entries}

    def _fail(self, image: str, reason: str) -> None:
        self.failures[image] = reason
        log.warning("%s Its answers count as missing.", reason)
