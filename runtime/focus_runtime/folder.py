"""Open an engine folder and check its files; publish a new one."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from focus_runtime import cache
from focus_runtime.errors import FocusError
from focus_runtime.files import beside, replacing
from focus_runtime.manifest import MANIFEST, DecoderManifest, FileRecord, Manifest, read_manifest

M = TypeVar("M", bound=Manifest)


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


@contextmanager
def publishing(out: Path) -> Iterator[Path]:
    """Yields an empty folder, which takes the place of `out` if the block succeeds."""
    out = out.resolve()
    check_replaceable(out)
    partial, earlier = beside(out, "partial"), beside(out, "earlier")
    partial.mkdir(parents=True)
    try:
        yield partial
        check_replaceable(out)
        if out.exists():
            out.rename(earlier)
        partial.rename(out)
    finally:
        if earlier.exists() and not out.exists():
            earlier.rename(out)
        shutil.rmtree(partial, ignore_errors=True)
        shutil.rmtree(earlier, ignore_errors=True)


def check_replaceable(out: Path) -> None:
    """`out` may be absent, empty, or an engine folder with nothing added."""
    if not out.exists():
        return
    if not out.is_dir():
        raise FocusError(f"{out} is a file. Give --out a new folder.")
    if os.path.ismount(out) or out.samefile("."):
        raise FocusError(
            f"{out} cannot be swapped for a new folder while it is mounted or current. "
            f"Give --out a folder inside it, such as {out / 'engine'}."
        )
    try:
        ours = {MANIFEST, *read_manifest(out).files}
    except FocusError:
        ours = set()
    if others := sorted(entry.name for entry in out.iterdir() if entry.name not in ours):
        raise FocusError(
            f"{out} holds {others[0]}, which is not part of an engine folder, so it was left as it "
            "is. Give --out a new or empty folder."
        )
