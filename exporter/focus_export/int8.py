"""Quantize an encoder's stages with ONNX Runtime's quantizer, after smoothing their outliers."""

import logging
from collections.abc import Iterable, Sequence
from importlib import import_module
from pathlib import Path

import numpy as np
import onnx_ir as ir

from focus_export.measuring import measure
from focus_export.samples import images_in
from focus_passes import smooth, tap_channels
from focus_passes.editing import finish
from focus_passes.smoothing import Smoothed
from focus_runtime import FocusError
from focus_runtime.backends.sessions import onnxruntime
from focus_runtime.manifest import Quantization, Shapes
from focus_runtime.preprocessing import Tiles

log = logging.getLogger(__name__)

IMAGES = range(3, 48 + 1)


def split_images(folder: Path | None) -> tuple[list[Path], list[Path]]:
    """Those to calibrate on, and every third, which is held out for verification."""
    paths = images_in(folder, IMAGES[-1]) if folder else []
    if len(paths) not in IMAGES:
        raise FocusError(
            "int8 is calibrated on photos like those that the engine will see. Give --images a "
            f"folder of at least {IMAGES[0]}; up to {IMAGES[-1]} are used."
        )
    return [path for n, path in enumerate(paths) if n % 3 != 1], paths[1::3]


def quantize(
    stages: list[ir.Model], shapes: Shapes, images: Iterable[Tiles], scratch: Path, *, for_gpu: bool
) -> Quantization:
    """Replaces the fp32 stages."""
    log.info("Measuring activations, for int8")
    measured = measure(_tapped(stages), "channels", shapes, images, scratch)
    products = left_out = 0
    for number, channels in enumerate(measured):
        # TensorRT takes only symmetric ranges.
        smoothed = smooth(stages[number], channels, symmetric=for_gpu)
        products, left_out = products + len(smoothed.products), left_out + smoothed.left_out
        if smoothed.products:  # to the quantizer, none means all
            stages[number] = _quantized(stages[number], smoothed, symmetric=for_gpu)
    if not products:
        raise FocusError(
            "Every layer of this model is too sensitive for int8. Leave out --precision."
        )
    return Quantization("int8", products, left_out)


def _tapped(stages: Sequence[ir.Model]) -> list[ir.Model]:
    copies = [stage.clone() for stage in stages]
    for copy in copies:
        tap_channels(copy)
    return copies


def _quantized(stage: ir.Model, smoothed: Smoothed, *, symmetric: bool) -> ir.Model:
    quantization = import_module(f"{onnxruntime().__name__}.quantization")
    proto = ir.to_proto(stage)
    quantization.quant_utils.add_infer_metadata(proto)  # or it would be saved and read again
    ranges = {name: tuple(np.array(bounds, np.float32)) for name, bounds in smoothed.ranges.items()}
    signed, unsigned = quantization.QuantType.QInt8, quantization.QuantType.QUInt8
    quantizer = quantization.QDQQuantizer(
        proto,
        per_channel=True,
        reduce_range=False,
        weight_qType=signed,
        activation_qType=signed if symmetric else unsigned,
        tensors_range=quantization.calibrate.TensorsData(
            quantization.CalibrationMethod.MinMax, ranges
        ),
        nodes_to_quantize=smoothed.products,
        nodes_to_exclude=[],
        op_types_to_quantize=["MatMul"],
        extra_options={
            "ActivationSymmetric": symmetric,
            "OpTypesToExcludeOutputQuantization": ["MatMul"],
            "QDQOpTypePerChannelSupportToAxis": {"MatMul": 1},
        },
    )
    model = ir.serde.deserialize_model(quantizer.quantize_model())
    finish(model)
    return model
