"""What the makers of bundles share about the file that they write."""

import os
from pathlib import Path

from focus_runtime import FocusError
from focus_runtime.bundle import read_bundle
from focus_runtime.manifest import BUNDLE, MANIFEST


def check_bundle_output(out: Path) -> None:
    """Only a bundle is replaced, and never the one that an engine folder's checksums cover."""
    if out.is_dir() or (out.is_file() and out.stat().st_size):
        try:
            read_bundle(out)
        except FocusError as error:
            raise FocusError(
                f"{out} exists and is not a sound bundle. Give --out a new name."
            ) from error
    if out.name == BUNDLE and out.with_name(MANIFEST).exists():
        raise FocusError(f"{out} is the name of an engine folder's own bundle. Give --out another.")
    out.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(out.parent, os.W_OK):
        raise FocusError(f"{out.parent} is read-only. Give --out another place.")


def file_name(path: Path) -> str:
    """For the bundle, which others may be given: no folders, and valid Unicode."""
    return os.fsencode(path.absolute().name).decode(errors="replace")
