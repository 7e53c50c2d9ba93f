"""CHAIR (Rohrbach et al., 2018): objects that a caption names and the image lacks."""

import logging
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from focus_calibration.coco import Annotations, Labelled, read_captions
from focus_calibration.scoring.benchmark import (
    HIGHER,
    LOWER,
    NEITHER,
    Benchmark,
    Counts,
    Judgement,
    Metric,
    Question,
    fraction,
)
from focus_calibration.scoring.vocabulary import Vocabulary, read_synonyms
from focus_runtime import FocusError

log = logging.getLogger(__name__)

PROMPT = "Please describe the image in detail."


def _f1(counts: Counts) -> np.ndarray:
    return fraction(2 * counts["found"], counts["named"] + counts["present"])


CHAIR_S = Metric("chair_s", "CHAIR_S", LOWER, lambda c: c.share("faulty", "captions"), decides=True)
CHAIR_I = Metric("chair_i", "CHAIR_I", LOWER, lambda c: c.share("hallucinated", "mentions"))
RECALL = Metric("recall", "recall", HIGHER, lambda c: c.share("found", "present"), decides=True)
METRICS = [
    CHAIR_S,
    CHAIR_I,
    RECALL,
    Metric("precision", "precision", HIGHER, lambda c: c.share("found", "named")),
    Metric("f1", "F1", HIGHER, _f1),
    Metric("length", "words", NEITHER, lambda c: c.share("words", "captions"), is_rate=False),
]


class Chair(Benchmark):
    name = "chair"

    def __init__(
        self,
        annotations: Annotations,
        images: Iterable[Labelled],
        synonyms: Path | None,
        captions: Path | None = None,
        prompt: str = PROMPT,
    ) -> None:
        """An object is present if it is annotated, or if one of `captions` mentions it."""
        words = Vocabulary(read_synonyms(synonyms) if synonyms else {}, annotations.categories)
        if foreign := words.objects - set(map(words.object_of, annotations.categories)):
            log.warning(
                "%s has no category for %d objects of %s, such as %r. They count as absent.",
                *(annotations.path, len(foreign), synonyms, min(foreign)),
            )
        references = read_captions(captions) if captions else {}
        self._words, self._present, questions = words, {}, []
        for image in images:
            if captions and image.id not in references:
                raise FocusError(
                    f"{captions} has no caption of image {image.id}. Are they one data set?"
                )
            told = (x.object for text in references.get(image.id, ()) for x in words.mentions(text))
            self._present[image.id] = {*map(words.object_of, image.objects), *told}
            questions.append(Question(image.id, image.file_name, prompt))
        self.questions = questions

    def judge(self, question: Question, answer: str) -> Judgement:
        present, mentions = self._present[question.id], self._words.mentions(answer)
        named = {mention.object for mention in mentions}
        absent = [mention.span for mention in mentions if mention.object not in present]
        counts = {
            "captions": 1,
            "faulty": bool(absent),
            "mentions": len(mentions),
            "hallucinated": len(absent),
            "named": len(named),
            "present": len(present),
            "found": len(named & present),
            "words": len(answer.split()),
        }
        return Judgement(counts, bool(absent), absent)

    def metrics(self) -> list[Metric]:
        return METRICS

    def expected(self, question: Question) -> str:
        return ", ".join(sorted(self._present[question.id])) or "no objects"
