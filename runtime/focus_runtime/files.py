"""Write a file so that it appears whole or not at all."""

import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from focus_runtime.errors import FocusError


def beside(path: Path, role: str) -> Path:
    """An unused hidden name in the same folder, from which a rename is atomic."""
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.{role}")


def check_outputs(paths: Iterable[Path], suffix: str, images: Iterable[str | Path]) -> None:
    """Refuse, before any work, an output that cannot be written or would destroy an input."""
    inputs = {Path(image).resolve() for image in images}
    for path in paths:
        if path.suffix.lower() != suffix or path.is_dir():
            raise FocusError(f"{path} must be a {suffix} file.")
        if path.resolve() in inputs:
            raise FocusError(f"{path} is one of the images. Choose another name for the output.")
        path.parent.mkdir(parents=True, exist_ok=True)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    partial = beside(path, "partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
