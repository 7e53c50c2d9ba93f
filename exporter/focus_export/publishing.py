"""The last steps of every export: write, build, verify, and only then replace the folder."""

import ctypes
import gc
import logging
import platform
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from focus_export.output_folder import publishing
from focus_export.reports import Verdict
from focus_export.targets import Lowering
from focus_runtime import MismatchError
from focus_runtime.build import build_engines
from focus_runtime.manifest import Manifest, Precision, read_manifest

log = logging.getLogger(__name__)

# Fills a folder, and returns what compares it with the source model.
Writer = Callable[[Precision, Path], Callable[[], Verdict]]


@dataclass(frozen=True)
class Exported:
    manifest: Manifest
    verification: Verdict | None


def publish(out: Path, lowering: Lowering, write: Writer, *, verify: bool) -> Exported:
    def attempt(precision: Precision) -> Exported:
        with publishing(out) as folder:
            compare = write(precision, folder)
            _release_memory()  # the source model goes before the engines come
            if lowering.target == "tensorrt":
                build_engines(folder)
            report = compare() if verify else None
            if report:
                report.require_pass()
            return Exported(read_manifest(folder), report)

    for candidate, following in pairwise(lowering.precisions):
        try:
            return attempt(candidate)
        except MismatchError as error:
            log.warning("%s\nThe default precision fails, so exporting in %s.", error, following)
    try:
        return attempt(lowering.precisions[-1])
    except MismatchError as error:
        # A decoder is compared under the same rounding, so its integers are not the cause.
        if not lowering.integers or lowering.decoder:
            raise
        raise MismatchError(
            f"{error}\n{lowering.integers} is too coarse for this model. Leave out --precision."
        ) from error


def _release_memory() -> None:
    gc.collect()
    if platform.libc_ver()[0] == "glibc":  # which would keep much of what was freed
        ctypes.CDLL(None).malloc_trim(0)
