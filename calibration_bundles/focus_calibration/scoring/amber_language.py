"""How AMBER reads a description: NLTK finds its nouns, and spaCy says which words are alike."""

import textwrap
from collections.abc import Iterator
from functools import cache
from importlib import import_module

from focus_calibration.scoring.benchmark import Span
from focus_calibration.scoring.vocabulary import Vocabulary
from focus_runtime import UnavailableError

ALIKE = 0.8
VECTORS = "en_core_web_lg"
REMEDY = (
    "AMBER judges descriptions with NLTK and spaCy. Run:\n"
    "  pip install 'focus-export[amber]'\n"
    "  python -m nltk.downloader punkt_tab averaged_perceptron_tagger_eng wordnet\n"
    f"  python -m spacy download {VECTORS}\n"
    "Or give --lists-only, whose figures are not quite AMBER's."
)


class ListsOnly:
    """Every listed word is a noun, and is like no other."""

    def __init__(self, words: set[str]) -> None:
        self._vocabulary = Vocabulary({word: word for word in words}, (), phrases={})

    def nouns(self, text: str) -> Iterator[tuple[str, Span]]:
        return ((x.object, x.span) for x in self._vocabulary.matches(text))

    def alike(self, first: str, second: str) -> bool:
        return first == second


class Language:
    def __init__(self) -> None:
        try:
            nltk, spacy = import_module("nltk"), import_module("spacy")
            self._tokenize, self._tagger = nltk.word_tokenize, nltk.tag.PerceptronTagger()
            self._lemma = cache(nltk.stem.WordNetLemmatizer().lemmatize)
            list(self.nouns("A dog."))  # NLTK looks for its data only when it is used
            parts = (
                "tok2vec",
                "tagger",
                "parser",
                "senter",
                "attribute_ruler",
                "lemmatizer",
                "ner",
            )
            self._vector = cache(spacy.load(VECTORS, exclude=parts))
        except (ImportError, LookupError, OSError) as error:
            cause = textwrap.shorten(str(error).replace("*", ""), 160)
            raise UnavailableError(f"{REMEDY}\nThe cause: {cause}") from error
        self._similarity = cache(self._measure)

    def nouns(self, text: str) -> Iterator[tuple[str, Span]]:
        end = 0
        for token, tag in self._tagger.tag(self._tokenize(text)):
            # The tokenizer changes only quotation marks.
            if token not in ("``", "''") and (start := text.find(token, end)) >= 0:
                end = start + len(token)
                if tag.startswith("NN"):
                    yield self._lemma(token), (start, end)

    def alike(self, first: str, second: str) -> bool:
        return first == second or self._similarity(first, second) > ALIKE

    def _measure(self, first: str, second: str) -> float:
        one, other = self._vector(first), self._vector(second)
        return float(one.similarity(other)) if one.vector_norm and other.vector_norm else 0
