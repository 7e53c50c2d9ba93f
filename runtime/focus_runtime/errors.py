"""Errors that a user can act on. Each message gives the cause, and any remedy."""

from typing import Any


class FocusError(Exception):
    """The base of every error that is the input's or the machine's fault, not a bug."""


class ImageError(FocusError):
    """An image cannot be read."""


class BatchError(ImageError):
    """Some images of a list cannot be read. `results` has a Result or an ImageError for each."""

    def __init__(self, results: list[Any]) -> None:
        super().__init__("\n".join(str(r) for r in results if isinstance(r, ImageError)))
        self.results = results


class UnavailableError(FocusError):
    """This machine lacks a library, device or precision. `auto` moves on to the next backend."""


class MismatchError(FocusError):
    """An engine's results are not the source model's."""
