"""Open an engine folder and check its files; publish a new one."""

import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from focus_runtime import cache
from focus_runtime.errors import FocusError
from focus_runtime.files import replacing
from focus_runtime.manifest import MANIFEST, DecoderManifest, FileRecord, Manifest, read_manifest

M = TypeVar("M", bound=Manifest)

_ENGINE = r"\w+\.tensorrt(_rtx)?-[\w.]+\.[0-9a-f]{8}\.engine"
LEFTOVER = re.compile(rf"{_ENGINE}|\.({_ENGINE}|manifest\.json)\.[0-9a-f]+\.partial")


@dataclass(frozen=True)
class Folder(Generic[M]):
    """An engine folder whose files match its manifest."""

    path: Path
    manifest: M


def manifest_of(path: str | os.PathLike[str], pipeline: type[M]) -> M:
    """The manifest of a folder that has to be of one pipeline."""
    manifest = read_manifest(Path(path))
    if isinstance(manifest, pipeline):
        return manifest
    kind, command = (
        ("a decoder", "generate")
        if isinstance(manifest, DecoderManifest)
        else ("an encoder", "encode")
    )
    raise FocusError(
        f"{path} holds {kind}, {manifest.family}, which this command does not take. Use "
        f"`focus-run {command}`."
    )


def open_folder(
    path: str | os.PathLike[str], pipeline: type[Manifest] | None = None
) -> Folder[Any]:
    folder = Path(path)
    manifest = manifest_of(folder, pipeline) if pipeline else read_manifest(folder)
    for name, expected in manifest.files.items():
        file = folder / name
        if not file.is_file():
            raise FocusError(
                f"{file} is missing. Copy the whole engine folder, or export it again."
            )
        if not _matches(file, expected):
            raise FocusError(
                f"{file} does not match its checksum. Copy or export the folder again."
            )
    return Folder(folder, manifest)


def _matches(file: Path, expected: FileRecord) -> bool:
    """A file that has matched is read again only when its identity or times have changed."""
    stat = file.stat()
    key = (expected, stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    if cache.recall(key) is None:
        if stat.st_size != expected.size or record(file) != expected:
            return False
        cache.remember(key)
    return True


def record(file: Path) -> FileRecord:
    sha256 = hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(1 << 20):
            sha256.update(block)
        return FileRecord(stream.tell(), sha256.hexdigest())


def records(folder: Path) -> dict[str, FileRecord]:
    return {file.name: record(file) for file in sorted(folder.iterdir())}


def write_manifest(folder: Path, manifest: Manifest) -> None:
    with replacing(folder / MANIFEST) as partial:
        partial.write_bytes(manifest.to_json())


def leftovers(folder: Path, manifest: Manifest) -> set[str]:
    """What a killed build may have left: half-written files, and engines not yet listed."""
    names = (entry.name for entry in folder.iterdir())
    return {name for name in names if LEFTOVER.fullmatch(name) and name not in manifest.files}
