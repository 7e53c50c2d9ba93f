"""Write a file so that it appears whole or not at all."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def beside(path: Path, role: str) -> Path:
    """An unused hidden name in the same folder, from which a rename is atomic."""
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.{role}")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    partial = beside(path, "partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
