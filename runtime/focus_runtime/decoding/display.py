"""Show an answer filling in, on a terminal."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import groupby, takewhile

import numpy as np

from focus_runtime.decoding.decoder import Decoder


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


@contextmanager
def filling_in(engine: Decoder) -> Iterator[Callable[[int, np.ndarray], None] | None]:
    """Yields an `on_step`, or None where stderr is not a terminal."""
    if not sys.stderr.isatty():
        yield None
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
