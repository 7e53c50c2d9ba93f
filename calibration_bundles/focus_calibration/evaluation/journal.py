"""Answers, saved as they come, under keys of all that they depend on."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout

from focus_runtime import FocusError

HEADER = b'{"focus-export answers":1}\n'


class Entry(msgspec.Struct, frozen=True):
    key: str
    image: str  # this and the next two are for people who read the file
    method: str
    question: str
    answer: str
    seconds: float


def key_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()[:32]


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.entries: dict[str, Entry] = {}
        saved = path.read_bytes() if path.exists() else b""
        if not HEADER.startswith(saved[: len(HEADER)]):
            raise FocusError(f"{path} is not a file of saved answers. Give --out another name.")
        for line in saved.split(b"\n"):
            with suppress(ValueError):  # the header, or a line that was cut short
                entry = msgspec.json.decode(line, type=Entry)
                self.entries[entry.key] = entry
        self._append(HEADER[len(saved) :] or b"\n" * (not saved.endswith(b"\n")))

    def add(self, entries: Iterable[Entry]) -> None:
        added = {entry.key: entry for entry in entries}
        self._append(msgspec.json.Encoder().encode_lines(added.values()))
        self.entries |= added

    def _append(self, data: bytes) -> None:
        with self.path.open("ab") as stream:
            stream.write(data)


@contextmanager
def open_journal(path: Path) -> Iterator[Journal]:
    """One command at a time, so that two never mix their results."""
    lock = FileLock(path.with_name(f".{path.name}.lock"), timeout=0)
    try:
        lock.acquire()
    except Timeout as error:
        raise FocusError(
            f"Another command is writing {path}. Wait, or give --out another name."
        ) from error
    try:
        yield Journal(path)
    finally:
        lock.release()
