"""int8 encoders, and decoders with 8-bit and 4-bit weights."""

from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
import torch

from focus_export.cli import main
from focus_export.decoders.verify import verify
from focus_export.export import export
from focus_export.int8 import split_images
from focus_passes import rounded_weights, smooth, smoothing, tap_channels
from focus_passes.editing import FLOAT, Ops, add_output, finish, typed
from focus_runtime import MismatchError, load
from focus_runtime.comparison import distance
from focus_runtime.manifest import read_manifest
from tests.support.checkpoints import TINY_LAYERS
from tests.support.decoders import masked
from tests.support.half import rounding_session
from tests.support.pictures import picture, relative_error
from tests.support.published import Published


@pytest.mark.parametrize(
    ("name", "target"), [("smolvlm", "cpu"), ("qwen2.5-vl", "cpu"), ("llava", "tensorrt")]
)
def test_int8_is_close_on_a_new_image(exported, calibration_photos, name, target):
    if name == "qwen2.5-vl" and "vnni" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("without VNNI, OpenVINO's products saturate, and export refuses this model")
    folder = exported(name, target, "int8", images=calibration_photos)
    expected = load(exported(name), "onnxruntime").encode(picture())
    for backend in ("cpu", "onnxruntime"):
        engine = load(folder, backend)
        ours = engine.encode(picture(), keep=expected.keep)
        apart = distance(ours.embeddings[None], expected.embeddings[None])
        assert (
            engine.backend.precision == "int8"
            and apart.cosine >= 0.99
            and apart.relative_error > 1e-3
        )
    products = [
        node
        for stage in engine.manifest.graphs
        for node in ir.load(folder / stage).graph
        if node.op_type == "MatMul"
        and all(x.producer() and x.producer().op_type == "DequantizeLinear" for x in node.inputs)
    ]
    assert (
        len(products)
        == engine.manifest.quantization.products
        > engine.manifest.quantization.left_out
    )
    assert len(engine.manifest.builds) == (target == "tensorrt")


def test_a_result_below_the_bound_is_refused(
    models, calibration_photos, tmp_path, monkeypatch, no_gpu
):
    def clipped(*arguments, **options):
        found = smooth(*arguments, **options)
        found.ranges.update({name: (a / 9, b / 9) for name, (a, b) in found.ranges.items()})
        return found

    monkeypatch.setattr("focus_export.int8.smooth", clipped)
    options = {"model": str(models["llava"]), "images": calibration_photos, **TINY_LAYERS}
    with pytest.raises(MismatchError, match="int8 is too coarse"):
        export("llava", tmp_path / "engine", precision="int8", **options)
    assert not list(tmp_path.iterdir())


def test_int8_needs_images_and_holds_some_out(command, calibration_photos):
    for images in ([], ["--images", "."]):
        status, _, err = command(main, "llava", "--out=engine", "--precision=int8", *images)
        assert status == 1 and "Give --images a folder of at least 3" in err
    calibration, held_out = split_images(calibration_photos)
    assert (len(calibration), len(held_out), len({*calibration, *held_out})) == (4, 2, 6)


@pytest.mark.parametrize(("outliers", "left_out"), [("channel", 0), ("token", 1)])
def test_smoothing_keeps_the_result_and_leaves_out_what_it_cannot_mend(outliers, left_out):
    random = np.random.default_rng(0)
    x, weight = (random.normal(size=shape).astype("f4") for shape in [(4000, 32), (32, 16)])
    if outliers == "channel":
        x[:, 3] *= 300
        weight[3] /= 300
    else:
        x[7] *= 300
    matrix = ir.val("weight", const_value=ir.tensor(weight))
    graph = ir.Graph(
        [typed("x", FLOAT, x.shape)],
        [],
        nodes=[],
        initializers=[matrix],
        opset_imports={"": 20},
        name="product",
    )
    add_output(graph, Ops(graph).MatMul(graph.inputs[0], matrix), "y", FLOAT, [4000, 16])
    finish(model := ir.Model(graph, ir_version=9))
    tap_channels(tapped := model.clone())
    measured = rounding_session(tapped).run(["channels"], {"x": x})
    assert smooth(model, measured, symmetric=True).left_out == left_out
    assert relative_error(rounding_session(model).run(None, {"x": x})[0], x @ weight) < 1e-6
    unsmoothed = smoothing._noise(weight, 2 * np.abs(x).max() / 255, x.var(0), (x * x).mean(0))
    assert unsmoothed > smoothing.MOST_NOISE


@pytest.mark.parametrize(("bits", "least", "most"), [(8, 0.003, 0.01), (4, 0.05, 0.12)])
def test_rounding_costs_what_its_bits_should(bits, least, most):
    weight = np.random.default_rng(0).normal(size=(64, 256)) * np.geomspace(1e-3, 1, 64)[:, None]
    weight[5] = 0
    assert least < relative_error(rounded := rounded_weights(weight, bits), weight) < most
    assert not rounded[5].any()


@pytest.mark.parametrize("bits", [8, 4])
def test_a_decoder_computes_with_its_rounded_weights(exported, decoder_models, backend, bits):
    folder, ids = exported("llada", precision=f"int{bits}"), masked(20, 4)
    published, inputs = (
        Published(decoder_models["llada"]["model"]),
        (torch.tensor(ids)[None], torch.tensor(False)),
    )
    exact = published.logits(*inputs).numpy()
    for layer in published.model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = torch.from_numpy(rounded_weights(layer.weight.data.numpy(), bits))
    rounded = published.logits(*inputs).numpy()
    assert relative_error(load(folder, backend).logits([ids]), rounded) < 0.05
    reported = read_manifest(folder).quantization.logit_error
    assert 0.5 < reported / relative_error(rounded, exact) < 2
    assert verify(folder, backend=backend).passed
    weights = ir.load(folder / "decoder.onnx").graph.initializers.values()
    assert sum(weight.dtype.name == f"INT{bits}" for weight in weights) == 3 * 7 + 1
