"""The user's cache: checks that have passed, and compiled kernels. Losing it only costs time."""

import hashlib
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from focus_runtime.files import replacing


def _path(key: object) -> Path:
    return user_cache_path("focus-export") / hashlib.sha256(repr(key).encode()).hexdigest()


def recall(key: object) -> bytes | None:
    with suppress(OSError):
        return _path(key).read_bytes()
    return None


def remember(key: object, data: bytes = b"") -> None:
    with suppress(OSError):  # a device's home folder may be read-only
        _path(key).parent.mkdir(parents=True, exist_ok=True)
        with replacing(_path(key)) as partial:
            partial.write_bytes(data)
