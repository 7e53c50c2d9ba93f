"""The torch backend on the CPU. Its GPU side is among the doubles of test_gpu.py.

Inductor takes minutes, so these stop before it. benchmarks/torch_backend.py runs it.
"""

import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch._dynamo.testing import CompileCounter

from focus_passes.editing import FLOAT, Ops, add_output, typed
from focus_runtime import UnavailableError, load
from focus_runtime.torch_graphs import operators
from focus_runtime.torch_graphs.translation import translate
from tests.support.decoders import masked
from tests.support.pictures import assert_same_result, picture, relative_error

pytestmark = pytest.mark.usefixtures("no_gpu")


@pytest.fixture
def eagerly():
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.mark.parametrize("name", ["llava", "shikra", "smolvlm", "internvl large", "qwen2.5-vl"])
def test_encoders_equal_onnx_runtime(exported, eagerly, name):
    ours, theirs = (load(exported(name), backend) for backend in ("torch", "onnxruntime"))
    assert ours.backend.description.startswith("PyTorch") and "CPU" in ours.backend.description
    for image, options in ((picture(), {}), (picture(300, 260), {"ratio": 0.2, "invert": True})):
        assert_same_result(ours.encode(image, **options), theirs.encode(image, **options))


@pytest.mark.parametrize("name", ["mmada", "lumina"])
def test_image_tokenizers_equal_onnx_runtime(exported, eagerly, name):
    ours, theirs = (load(exported(name), backend) for backend in ("torch", "onnxruntime"))
    pixels = np.asarray(picture(96, 64))
    assert np.array_equal(ours.codes(pixels), theirs.codes(pixels))


def test_quantized_folders_run(exported, calibration_photos, eagerly):
    folder = exported("smolvlm", precision="int8", images=calibration_photos)
    ours, theirs = (load(folder, x).encode(picture(), ratio=0) for x in ("torch", "onnxruntime"))
    assert relative_error(ours.embeddings, theirs.embeddings) < 0.02
    for precision in ("int8", "int4"):
        folder = exported("llada", precision=precision)
        probe = np.load(folder / "probe.npz")
        (engine := load(folder, "torch")).backend.forward(
            [probe["ids"]], [np.arange(-4, 0) + len(probe["ids"])], probe["shift"]
        )
        assert relative_error(engine.backend.read("logits")[0], probe["logits"]) < 1e-5


def test_each_stage_is_one_graph_and_new_ratios_stop_compiling(exported, monkeypatch, empty_cache):
    counter, compile_ = CompileCounter(), torch.compile
    monkeypatch.setattr(torch, "compile", lambda x: compile_(x, backend=counter, fullgraph=True))
    ours, theirs = (load(exported("llava"), backend) for backend in ("torch", "onnxruntime"))
    for ratio in (0.5, 0.3, 0.8, 0):
        assert_same_result(*(engine.encode(picture(), ratio=ratio) for engine in (ours, theirs)))
    assert counter.frame_count == 3


def test_a_decoders_steps_are_whole_graphs(exported, monkeypatch):
    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda x: compile_(x, backend="eager", fullgraph=True))
    engines = [load(exported("llada"), backend) for backend in ("torch", "onnxruntime")]
    assert np.array_equal(*(engine.unmask(masked(28, 4), steps=2) for engine in engines))


def test_attention_is_fused_unless_its_probabilities_are_read(exported):
    module = translate(
        ir.load(exported("llava", "tensorrt") / "stage2.onnx").graph, torch.device("cpu")
    )
    targets = [node.target for node in module.graph.nodes]
    assert operators.attention in targets and operators.OPERATORS["Softmax"] not in targets


def test_an_unknown_operator_is_named():
    graph = ir.Graph([typed("x", FLOAT, [2])], [], nodes=[])
    add_output(graph, Ops(graph).Celu(graph.inputs[0]), "y", FLOAT, [2])
    with pytest.raises(UnavailableError, match="no Celu operator"):
        translate(graph, torch.device("cpu"))


def test_auto_takes_it_only_on_a_gpu(exported):
    assert load(exported("llava")).backend.name != "torch"
