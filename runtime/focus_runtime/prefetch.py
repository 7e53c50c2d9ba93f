"""Prepare the next inputs on other threads while the backend runs."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Given = TypeVar("Given")
Made = TypeVar("Made")


def prefetched(
    make: Callable[[Given], Made], inputs: Iterable[Given], ahead: int
) -> Iterator[Made]:
    """`map`, with `ahead` results in the making and no more, so that memory is flat."""
    pool = ThreadPoolExecutor(ahead)
    pending: deque[Future[Made]] = deque()
    try:
        for given in inputs:
            pending.append(pool.submit(make, given))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
