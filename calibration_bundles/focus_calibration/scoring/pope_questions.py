"""Make POPE's questions from any annotations in COCO's format."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, get_args

import msgspec

from focus_calibration.coco import Annotations, Labelled
from focus_calibration.scoring.benchmark import Label, Question
from focus_runtime import FocusError

Split = Literal["random", "popular", "adversarial"]
SPLITS: tuple[Split, ...] = get_args(Split)
OBJECTS = 3  # that are present, and as many that are absent


def make_questions(
    annotations: Annotations, images: Iterable[Labelled], splits: Sequence[Split], seed: int
) -> list[Question]:
    """How common an object is, alone or with another, is counted over all the annotations."""
    together: dict[str, Counter[str]] = defaultdict(Counter)
    for image in annotations.images:
        for name in (names := _names(image.objects)):
            together[name].update(names)
    # A category that is never used may be one that nobody labelled, so it is not asked about.
    popular = sorted(together, key=lambda name: (-together[name][name], name))
    chosen = sorted(images, key=lambda image: image.file_name.casefold())
    questions: list[Question] = []
    for split in dict.fromkeys(splits):
        for image in chosen:
            for name, label in _objects(image, split, popular, together, seed):
                text = f"Is there {'an' if name[0] in 'aeiou' else 'a'} {name} in the image?"
                questions.append(
                    Question(str(len(questions) + 1), image.file_name, text, label, split)
                )
    if not questions:
        raise FocusError(
            f"No image has one of the objects in {annotations.path} and lacks another, so there "
            "is nothing to ask."
        )
    return questions


def _objects(
    image: Labelled,
    split: Split,
    popular: Sequence[str],
    together: dict[str, Counter[str]],
    seed: int,
) -> Iterator[tuple[str, Label]]:
    draws = random.Random(f"{seed} {image.file_name.casefold()}")
    present = _names(image.objects)
    absent = [name for name in popular if name not in present]
    for name in draws.sample(present, min(OBJECTS, len(present), len(absent))):
        if split == "random":
            other = draws.choice(absent)
        else:
            other = absent[0] if split == "popular" else max(absent, key=together[name].__getitem__)
        absent.remove(other)
        yield from ((name, "yes"), (other, "no"))


def _names(objects: Iterable[str]) -> list[str]:
    return sorted({name.casefold() for name in objects if name})


def as_json_lines(questions: Iterable[Question]) -> bytes:
    """POPE's own format, with the split added."""
    return msgspec.json.Encoder().encode_lines(
        {
            "question_id": int(q.id),
            "image": q.image,
            "text": q.text,
            "label": q.label,
            "split": q.task,
        }
        for q in questions
    )
