"""Show an answer filling in."""

import logging
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import groupby, takewhile

import numpy as np

from focus_runtime.decoding.decoder import Decoder

log = logging.getLogger(__name__)

QUIET_SECONDS = 5


def printable(text: str) -> str:
    """Without control characters, by which a model's output could command the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)


def partial_text(engine: Decoder, ids: np.ndarray, blank: str) -> str:
    manifest = engine.manifest
    shown = takewhile(lambda token: token not in manifest.end_ids, ids.tolist())
    return "".join(
        blank * len(list(run)) if masked else engine.prompter.decode(np.array(list(run)))
        for masked, run in groupby(shown, lambda token: token == manifest.mask_id)
    )


def _counting(mask_id: int) -> Callable[[int, np.ndarray], None]:
    last = time.monotonic()

    def count(_: int, ids: np.ndarray) -> None:
        nonlocal last
        if time.monotonic() - last >= QUIET_SECONDS:
            last = time.monotonic()
            log.info("%d of %d tokens", np.count_nonzero(ids != mask_id), len(ids))

    return count


@contextmanager
def filling_in(engine: Decoder) -> Iterator[Callable[[int, np.ndarray], None] | None]:
    """Yields an `on_step`, which off a terminal only counts. On a GPU, where that would cost a wait
    at each step and an answer takes seconds, it then yields None."""
    if not sys.stderr.isatty():
        yield None if engine.backend.on_gpu else _counting(engine.manifest.mask_id)
        return
    from rich.console import Console  # only a terminal pays for the import
    from rich.live import Live
    from rich.text import Text

    console = Console(stderr=True)
    blank = "_" if console.options.ascii_only else "░"
    with Live(console=console, transient=True, auto_refresh=False, redirect_stdout=False) as live:

        def show(_: int, ids: np.ndarray) -> None:
            filled = np.count_nonzero(ids != engine.manifest.mask_id)
            text = printable(partial_text(engine, ids, blank))
            live.update(
                Text.assemble((f"{filled} of {len(ids)} tokens\n", "dim"), text), refresh=True
            )

        yield show
