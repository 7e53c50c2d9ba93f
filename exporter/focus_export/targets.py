"""Decide what a folder is lowered for, and refuse early what this machine cannot deliver."""

import logging
import shutil
from dataclasses import dataclass

from focus_runtime import UnavailableError
from focus_runtime.backends.onnxruntime_cuda import check_provider
from focus_runtime.backends.openvino import check_bf16
from focus_runtime.backends.pytorch import check_torch_gpu
from focus_runtime.backends.sessions import onnxruntime
from focus_runtime.build import find_builder
from focus_runtime.cuda.device import find_gpu
from focus_runtime.manifest import Integers, Precision, Target
from focus_runtime.tensorrt_library import find_libraries

log = logging.getLogger(__name__)

FIRST_WITH_BF16 = 80


@dataclass(frozen=True)
class Lowering:
    target: Target
    precisions: tuple[Precision, ...]  # the first that passes verification is used
    backend: str  # what verifies the folder on this machine
    integers: Integers | None
    decoder: bool


def choose_lowering(
    target: Target | None,
    precision: Precision | Integers | None,
    *,
    decoder: bool = False,
    overflows_fp16: bool = False,
) -> Lowering:
    onnxruntime()  # a broken installation is refused now, and not after tracing
    target = target or _fastest_target()
    backend: str = target
    if target == "tensorrt" and find_builder()[1] is None:
        backend = "cpu"
    elif target == "cuda":
        try:
            backend = _cuda_backend()
        except UnavailableError as error:
            raise UnavailableError(
                f"--target cuda cannot run here. {error} To export for another machine's GPU, use "
                "--target tensorrt."
            ) from error
    elif (target, precision) == ("cpu", "bf16"):
        check_bf16()
    defaults = _defaults(target, decoder, overflows_fp16)
    if precision == "int8" or precision == "int4":
        return Lowering(target, defaults[:1], backend, precision, decoder)
    return Lowering(target, (precision,) if precision else defaults, backend, None, decoder)


def _cuda_backend() -> str:
    """What runs a folder on this machine's GPU with no engines."""
    try:
        check_provider()
    except UnavailableError as error:
        try:
            check_torch_gpu()
        except UnavailableError:
            raise error from None
        return "torch"
    return "cuda"


def _defaults(target: Target, decoder: bool, overflows_fp16: bool) -> tuple[Precision, ...]:
    if target == "cpu":
        return ("auto",) if decoder else ("auto", "fp32")
    if not ((decoder or overflows_fp16) and _gpu_has_bf16()):
        return "fp16", "fp32"
    # bf16 is the type that these are trained in, and no input can overflow it.
    return ("bf16", "fp16") if decoder else ("bf16", "fp16", "fp32")


def _gpu_has_bf16() -> bool:
    try:
        return find_gpu().capability >= FIRST_WITH_BF16
    except UnavailableError:
        return True  # engines that are built with no GPU run from there on


def _fastest_target() -> Target:
    try:
        find_libraries(find_gpu())
        return "tensorrt"
    except UnavailableError as error:
        reason = error
    try:
        _cuda_backend()
        return "cuda"
    except UnavailableError:
        if shutil.which("nvidia-smi"):
            log.warning("Exporting for the CPU, not this machine's GPU. %s", reason)
    return "cpu"
