"""Replace an engine folder whole, whatever kills the export and whoever else writes there."""

import ctypes
import glob
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from focus_runtime import FocusError
from focus_runtime.files import beside
from focus_runtime.folder import leftovers
from focus_runtime.manifest import MANIFEST, read_manifest

AT_FDCWD, RENAME_EXCHANGE = -100, 2


@contextmanager
def publishing(out: Path) -> Iterator[Path]:
    """Yields an empty folder, which takes the place of `out` if the block succeeds."""
    out = out.resolve()
    _clear_abandoned(out)
    check_replaceable(out)
    scratch = beside(out, "partial")
    scratch.mkdir(parents=True)
    try:
        with FileLock(scratch / "lock"):  # which a kill releases
            (new := scratch / "new").mkdir()
            yield new
            check_replaceable(out)
            if not _exchange(new, out):
                with suppress(FileNotFoundError):
                    out.rename(scratch / "earlier")
                new.rename(out)
    finally:
        _clear(scratch, out)


def _exchange(first: Path, second: Path) -> bool:
    """In one step, where both exist and the system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    names = AT_FDCWD, os.fsencode(first), AT_FDCWD, os.fsencode(second)
    return rename is not None and rename(*names, RENAME_EXCHANGE) == 0


def _clear_abandoned(out: Path) -> None:
    for scratch in out.parent.glob(f".{glob.escape(out.name)}.{'[0-9a-f]' * 8}.partial"):
        with suppress(OSError):  # it is in use, or someone else's
            with FileLock(scratch / "lock", timeout=0):
                pass
            _clear(scratch, out)


def _clear(scratch: Path, out: Path) -> None:
    if (scratch / "earlier").exists() and not out.exists():
        (scratch / "earlier").rename(out)
    shutil.rmtree(scratch, ignore_errors=True)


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
        manifest = read_manifest(out)
        ours = {MANIFEST, *manifest.files, *leftovers(out, manifest)}
    except FocusError as error:
        if (out / MANIFEST).exists():
            raise FocusError(
                f"{out} has a {MANIFEST} that this release cannot read, so it was left as it is. "
                "Remove the folder, or give --out a new one."
            ) from error
        ours = set()
    if others := sorted(entry.name for entry in out.iterdir() if entry.name not in ours):
        raise FocusError(
            f"{out} holds {others[0]}, which is not part of an engine folder, so it was left as it "
            "is. Give --out a new or empty folder."
        )
