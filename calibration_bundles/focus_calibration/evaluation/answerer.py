"""What evaluation and tuning need of a model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from PIL import Image

from focus_runtime import ImageError

Method = TypeVar("Method")  # its settings. None is the unmodified model.


@dataclass(frozen=True)
class Prompt:
    text: str
    max_tokens: int
    one_sentence: bool = False  # nothing after the first is read, so the answer may end there


@dataclass(frozen=True)
class Job(Generic[Method]):
    image: Image.Image
    prompts: Mapping[Method | None, Sequence[Prompt]]

    @property
    def size(self) -> int:
        return sum(map(len, self.prompts.values()))


@dataclass(frozen=True)
class Reply(Generic[Method]):
    answers: Mapping[Method | None, Sequence[str]]
    masks: Mapping[Method | None, Image.Image] = field(default_factory=dict)


class Answerer(ABC, Generic[Method]):
    identity: object  # all that an answer depends on, but for the image, prompt and method
    description: str
    batch: int  # answers that are worth making together
    description_tokens: int  # the usual limit for a caption

    @abstractmethod
    def answer(self, jobs: Sequence[Job[Method]]) -> list[Reply[Method] | ImageError]: ...

    @abstractmethod
    def name(self, method: Method) -> str: ...
