"""Look in a profile for copies to the host, and for waits, between a run's stages or steps."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

from torch.profiler import DeviceType, profile, record_function

from benchmarks.gpu.part import Part
from focus_runtime.cuda.device import Device


def between(events: Sequence[Any], work: Sequence[Any], pattern: str) -> int:
    """How many events match `pattern` from the start of `work` to its end."""
    start, end = min(x.time_range.start for x in work), max(x.time_range.end for x in work)
    return sum(start < x.time_range.start < end for x in events if re.search(pattern, x.name))


def check_profile(part: Part, backend: Any, run: Callable[[], object]) -> None:
    for _ in range(3):
        run()
    with ExitStack() as stack:
        # The profiler sees the runtime API's waits, but not the driver API's, which are ours.
        for owner, name in ((backend, "_enqueue"), (Device, "synchronize"), (Device, "download")):
            marked = record_function(f"focus {name}")(getattr(owner, name))
            stack.enter_context(patch.object(owner, name, marked))
        with profile() as profiler:
            run()
    events = profiler.events()
    host = [x for x in events if x.device_type == DeviceType.CPU]
    device = [x for x in events if x.device_type == DeviceType.CUDA]
    enqueued = [x for x in host if x.name == "focus _enqueue"]
    waits = between(host, enqueued, "^cu.*Synchronize|^focus (synchronize|download)")
    part.check("waits and downloads between stages", waits, at_most=0)
    # With no kernel in a real profile, CUPTI is not working, and `between` fails.
    kernels = [x for x in device if not x.name.startswith(("Memcpy", "Memset", "focus "))]
    if part.rehearsal:  # which has no device to profile
        device = kernels = enqueued
    copies = between(device, kernels, "DtoH")
    part.check("copies to the host between kernels", copies, at_most=0, judged=not part.rehearsal)
    spent = Counter[str]()
    for kernel in kernels:
        spent[kernel.name[:120]] += round(kernel.time_range.elapsed_us())
    part.note(longest_kernels_us=dict(spent.most_common(12)))
