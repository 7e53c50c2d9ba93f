"""Compile `dpp.cu` with NVRTC and launch it. That file explains the algorithm."""

import ctypes
from collections.abc import Iterator
from pathlib import Path

from focus_runtime import cache
from focus_runtime.backends.base import require
from focus_runtime.cuda.device import BINDINGS, Device, Handle, checked
from focus_runtime.errors import UnavailableError
from focus_runtime.preprocessing import round_up

SOURCE = Path(__file__).with_suffix(".cu")
KERNELS = ("prepare", "multiply", "pick_panel_32", "pick_panel_16", "pick_streaming", "finish")

# These mirror the constants of dpp.cu.
THREADS, WARPS, BLOCK_SIDE, SLAB = 256, 8, 64, 16
MAX_PANEL_TOKENS = 2048
MAX_STREAMING_BLOCKS = 1024


class _Selection(ctypes.Structure):
    _pointers = "importance features slots unit residuals picked similarity factor bests"
    _sizes = "tokens width count slot_count padded_tokens padded_width panel"
    _fields_ = [(name, ctypes.c_void_p) for name in _pointers.split()] + [
        (name, ctypes.c_int) for name in _sizes.split()
    ]


def compile_kernels(capability: int) -> bytes:
    nvrtc = require("cuda.bindings.nvrtc", BINDINGS)
    source = SOURCE.read_bytes()
    try:
        key = ("cubin", source, capability, nvrtc.nvrtcVersion()[1:])
    except RuntimeError as error:
        raise UnavailableError(f"NVRTC was not found. Install {BINDINGS}.") from error
    if cubin := cache.recall(key):
        return cubin
    program = checked(nvrtc.nvrtcCreateProgram, source, SOURCE.name.encode(), 0, [], [])
    try:
        options = [f"--gpu-architecture=sm_{capability}".encode(), b"--std=c++17"]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0] != 0:
            log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize, program))
            checked(nvrtc.nvrtcGetProgramLog, program, log)
            reason = log.rstrip(b"\0\n").decode()
            raise UnavailableError(f"NVRTC cannot compile for SM {capability / 10}: {reason}")
        binary = bytearray(checked(nvrtc.nvrtcGetCUBINSize, program))
        checked(nvrtc.nvrtcGetCUBIN, program, binary)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    cache.remember(key, bytes(binary))
    return bytes(binary)


class DppKernel:
    """Selection for features up to `[tiles, tokens, width]`. All its memory is allocated here."""

    def __init__(self, device: Device, tiles: int, tokens: int, width: int) -> None:
        self._device = device
        self._module = device.load_module(compile_kernels(device.gpu.capability))
        self._kernels = {name: device.kernel(self._module, name) for name in KERNELS}
        padded = round_up(tokens, BLOCK_SIDE)
        in_panels = min(padded, MAX_PANEL_TOKENS)
        words = {
            "unit": padded * round_up(width, SLAB),
            "residuals": padded,
            "picked": 1,
            "similarity": in_panels * in_panels,
            "factor": in_panels * 32,
            "bests": 2 * padded,
        }
        self._workspace = {name: device.allocate(4 * tiles * n) for name, n in words.items()}

    def enqueue(
        self,
        importance: Handle,
        features: Handle,
        slots: Handle,
        *,
        shape: tuple[int, ...],
        count: int,
        has_cls: bool,
    ) -> None:
        """`shape` is that of `features`."""
        tiles, tokens, width = shape
        padded = round_up(tokens, BLOCK_SIDE)
        buffers = {
            "importance": importance,
            "features": features,
            "slots": slots,
            **self._workspace,
        }
        selection = _Selection(
            **{name: int(buffer) for name, buffer in buffers.items()},
            tokens=tokens,
            width=width,
            count=count,
            slot_count=count + has_cls,
            padded_tokens=padded,
            padded_width=round_up(width, SLAB),
            panel=32 if padded <= 1024 else 16 if padded <= MAX_PANEL_TOKENS else 0,
        )
        for name, blocks, threads, step in _launches(selection):
            kernel = self._kernels[name]
            self._device.launch(kernel, (blocks, tiles), threads, selection, ctypes.c_int(step))


def _launches(selection: _Selection) -> Iterator[tuple[str, int, int, int]]:
    padded, panel = selection.padded_tokens, selection.panel
    steps = min(selection.count, selection.width)  # the similarity's rank: then all are spent
    yield "prepare", padded // WARPS, THREADS, 0
    if panel:
        side = padded // BLOCK_SIDE
        for step in range(0, steps, panel):
            yield "multiply", side * (side + 1) // 2, THREADS, step
            yield f"pick_panel_{panel}", 1, padded * panel // 32, step
    else:
        for step in range(steps + 1):  # each launch records the winner of the one before
            yield "pick_streaming", min(padded // WARPS, MAX_STREAMING_BLOCKS), THREADS, step
    yield "finish", -(-selection.tokens // THREADS), THREADS, 0
