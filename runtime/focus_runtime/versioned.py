"""Read a JSON file that carries a format version."""

from pathlib import Path
from typing import Any

import msgspec

from focus_runtime.errors import FocusError


class _Header(msgspec.Struct):
    format_version: int


def read_versioned(path: Path, schema: Any, newest: int, fault: str, remedy: str) -> Any:
    """The version is read first, so that a newer file is not called damaged."""
    try:
        text = path.read_text("utf-8-sig")
        version = msgspec.json.decode(text, type=_Header).format_version
        if version > newest:
            raise FocusError(
                f"{path} has format version {version}, and this release reads up to {newest}. "
                "Upgrade focus-runtime."
            )
        return msgspec.json.decode(text, type=schema)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise FocusError(f"{path} {fault}: {error}. {remedy}") from error
