"""Find the objects that a caption mentions, by CHAIR's rules."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from inflection import pluralize

from focus_calibration.input_files import read_lines, refusal
from focus_calibration.scoring.benchmark import Span

# As in the Treebank tokenizer that CHAIR uses, a hyphen joins words and other marks part them.
TOKEN = re.compile(r"[^\W_]+(?:[-/][^\W_]+)*|\S")
ANIMALS = ("bird", "cat", "dog", "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe")
# Phrases that would otherwise count as a person, a train or a chair, and what each means.
PHRASES = {
    **{f"{age} {x}": x for age in ("baby", "adult") for x in (*ANIMALS, "animal", "cub")},
    "passenger jet": "jet",
    "passenger train": "train",
    "toilet seat": "toilet",
    "home plate": "",
    "train track": "",
}


@dataclass(frozen=True)
class Mention:
    object: str
    words: str
    span: Span


class Vocabulary:
    """`synonyms` gives the object for each word or phrase. A category that it lacks is its own."""

    def __init__(
        self, synonyms: dict[str, str], categories: Iterable[str], phrases: dict[str, str] = PHRASES
    ) -> None:
        self._named = {words: words for words in map(plain, categories) if words} | synonyms
        meanings = {phrase: self._named.get(word) for phrase, word in phrases.items()} | self._named
        plurals = {form: words for words in meanings for form in (pluralize(words), f"{words}s")}
        self._forms = {
            form: (words, meanings[words])
            for form, words in (plurals | {x: x for x in meanings}).items()
        }
        self._openings = {form.partition(" ")[0] for form in self._forms}
        self._longest = max(form.count(" ") for form in self._forms) + 1

    @property
    def objects(self) -> set[str]:
        return set(self._named.values())

    def object_of(self, category: str) -> str:
        return self._named.get(plain(category), category)

    def mentions(self, caption: str) -> list[Mention]:
        found = list(self.matches(caption))
        if any(mention.words in ("toilet", "toilet seat") for mention in found):
            return [mention for mention in found if mention.words != "seat"]
        return found

    def matches(self, caption: str) -> Iterator[Mention]:
        """From left to right, the longest phrase first."""
        tokens = list(TOKEN.finditer(caption))
        words, free = [token[0].casefold() for token in tokens], 0
        for start, word in enumerate(words):
            if start < free or word not in self._openings:
                continue
            for end in range(min(start + self._longest, len(words)), start, -1):
                if found := self._forms.get(" ".join(words[start:end])):
                    free = end
                    if found[1]:
                        span = tokens[start].start(), tokens[end - 1].end()
                        yield Mention(found[1], found[0], span)
                    break


def plain(text: str) -> str:
    return " ".join(TOKEN.findall(text.casefold().replace("_", " ")))


def read_synonyms(path: Path) -> dict[str, str]:
    """CHAIR's `synonyms.txt`: on each line an object, then its other names, parted by commas."""
    synonyms: dict[str, str] = {}
    for line, text in read_lines(path):
        if stray := re.search(r"[;\t{\[|\"]", text.strip()):
            raise refusal(path, line, f"names are parted by commas, and this has {stray[0]!r}.")
        names = [name for name in map(plain, text.split(",")) if name]
        for name in names:
            if synonyms.setdefault(name, names[0]) != names[0]:
                raise refusal(path, line, f"{name!r} already means {synonyms[name]!r}.")
    if not synonyms:
        raise refusal(path, 1, "the file has no names.")
    return synonyms
