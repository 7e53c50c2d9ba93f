"""Read benchmarks' text and JSON files, so that every refusal names the file and line."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from focus_runtime import FocusError

T = TypeVar("T")

_BETWEEN = re.compile(r"[\s,]*")


def canonical_id(value: object) -> str:
    """139, 139.0, "139" and "000139" are one id."""
    text = str(value).strip().casefold()
    return number[1] if (number := re.fullmatch(r"0*(\d+)(?:\.0*)?", text)) else text


def refusal(path: Path, line: int, fault: str) -> FocusError:
    return FocusError(f"{path}, line {line}: {fault}")


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise refusal(path, line, "this is not UTF-8. Save the file as UTF-8.") from error


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Those that are not blank, with their numbers."""
    lines = enumerate(read_text(path).split("\n"), 1)
    return ((number, line) for number, line in lines if line.strip())


@dataclass(frozen=True)
class Record:
    """One JSON object, with its keys in lower case."""

    path: Path
    line: int
    fields: dict[str, Any]

    def refusal(self, fault: str) -> FocusError:
        return refusal(self.path, self.line, fault)

    def has(self, *keys: str) -> bool:
        return any(self.fields.get(key) is not None for key in keys)

    def get(self, kind: Any, *keys: str) -> Any:
        """The first of `keys` that it has."""
        key = next(filter(self.has, keys), None)
        if key is None:
            raise self.refusal(f"this entry has no {' or '.join(map(repr, keys))}.")
        try:
            return msgspec.convert(self.fields[key], kind)
        except msgspec.ValidationError as error:
            raise self.refusal(f"its {key!r} is of the wrong type. {error}.") from error

    def text(self, *keys: str) -> str:
        if text := self.get(str, *keys).strip():
            return str(text.encode(errors="replace").decode())  # JSON can spell half a character
        raise self.refusal(f"its {next(filter(self.has, keys))!r} is blank.")

    def id(self, *keys: str) -> str:
        return canonical_id(self.get(int | float | str, *keys))


def read_records(path: Path) -> list[Record]:
    """The objects of a JSON array, or of JSON Lines."""
    text, decoder = read_text(path).rstrip(), json.JSONDecoder()
    start = len(text) - len(text.lstrip())
    is_array = text.startswith("[", start)
    position, line, counted, records = start + is_array, 1, 0, []
    while True:
        position = _BETWEEN.match(text, position).end()  # type: ignore[union-attr]
        if text[position : position + 2] == ("]" if is_array else ""):
            break
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise refusal(path, error.lineno, f"this is not JSON ({error.msg}).") from error
        except (RecursionError, ValueError) as error:
            raise refusal(path, line, f"this entry cannot be read ({error}).") from error
        if not isinstance(value, dict):
            raise refusal(path, line, "each entry is a JSON object, and this one is not.")
        records.append(Record(path, line, {k.strip().casefold(): v for k, v in value.items()}))
    if not records:
        raise refusal(path, 1, "the file has no entries.")
    return records


def by_id(records: Iterable[Record], *keys: str) -> dict[str, Record]:
    found: dict[str, Record] = {}
    for record in records:
        earlier = found.setdefault(name := record.id(*keys), record)
        if earlier.fields != record.fields:
            raise record.refusal(f"id {name} is on line {earlier.line} too. Remove one.")
    return found


def read_document(path: Path, kind: type[T], what: str) -> T:
    """A file of one JSON object. What `kind` does not name is skipped, which suits large ones."""
    data = read_text(path).encode()
    try:
        # Not strict, as labelling tools write numbers as text, and whole ones with a point.
        return msgspec.json.decode(data, type=kind, strict=False)
    except msgspec.DecodeError as error:
        line = data.count(b"\n", 0, _place(data, str(error))) + 1
        raise refusal(path, line, f"{error}. This is not {what}.") from error


def _place(data: bytes, message: str) -> int:
    """msgspec names a byte, or the path of a value."""
    if byte := re.search(r"\(byte (\d+)\)", message):
        return int(byte[1])
    try:
        if entry := re.search(r"`\$\.(\w+)\[(\d+)]", message):
            entries = msgspec.json.decode(data, type=dict[str, msgspec.Raw])[entry[1]]
            return data.find(
                bytes(msgspec.json.decode(entries, type=list[msgspec.Raw])[int(entry[2])])
            )
    except msgspec.DecodeError as error:  # a second fault, further on
        return _place(data, str(error))
    return len(data.rstrip()) if "truncated" in message else 0
