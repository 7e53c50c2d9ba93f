"""`focus-export onnx`, on tiny vision transformers from each of PyTorch's exporters."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers

from focus_export.cli import main
from focus_export.export import export
from focus_runtime import load
from focus_runtime.backends.sessions import cpu_session, session_runner
from focus_runtime.backends.stages import image_feeds
from focus_runtime.preprocessing import Tiles
from tests.support.foreign import EXAMPLE, PROCESSOR, SIZES, dinov2, in_pytorch, saved, sharpened
from tests.support.pictures import picture, relative_error

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)

LAYERS = {"source_layers": (0, 0), "focus_layers": (1, 2)}
OPTIONS = ["--source-layers", "0", "--focus-layers", "1-2", "--out", "engine"]
EVERY_AXIS = {"x": dict(enumerate(["batch", "channels", "height", "width"]))}


def vit(attention="sdpa"):
    config = transformers.ViTConfig(
        **SIZES, image_size=64, intermediate_size=48, num_labels=10, attn_implementation=attention
    )
    return sharpened(transformers.ViTForImageClassification(config))


CASES = {
    "as optimum does": (lambda: dinov2("eager"), {"opset_version": 18, "dynamic_axes": EVERY_AXIS}),
    "old opset and two images": (vit, {"opset_version": 14, "example": EXAMPLE.repeat(2, 1, 1, 1)}),
    "registers": (lambda: dinov2(registers=4), {"dynamo": True}),
    "the default exporter": (dinov2, {"dynamo": True}),
    "the Attention operator": (vit, {"dynamo": True, "opset_version": 23}),
}


@pytest.mark.parametrize("case", CASES)
def test_equals_the_method_in_pytorch(tmp_path, no_gpu, case):
    pytest.importorskip("tensorrt_rtx")
    model = CASES[case][0]()
    path = saved(model, tmp_path / "given", **CASES[case][1])
    operators = {node.op_type for node in onnx.load(path).graph.node}
    assert ("Attention" in operators) == ("Attention" in case) != ("Softmax" in operators)
    options = {"model": str(path), "target": "tensorrt", "precision": "fp32", **LAYERS}
    manifest = export("onnx", tmp_path / "engine", **options).manifest
    assert manifest.builds and manifest.shapes.max_batch == 8
    engine = load(tmp_path / "engine", "cpu")
    masked, stock = in_pytorch(model, PROCESSOR, picture(), manifest.recipe)
    ours = engine.encode(picture())
    assert np.array_equal(ours.keep[0], masked.keep)
    assert relative_error(ours.embeddings, masked.embeddings.numpy()) <= 1e-4
    assert relative_error(ours.embeddings, stock.numpy()) > 0.01
    assert relative_error(engine.encode(picture(), ratio=0).embeddings, stock.numpy()) <= 1e-4

    pixels = np.concatenate([engine.prepare(picture(seed=n)).pixels for n in (1, 0, 2)])
    first = session_runner(cpu_session(tmp_path / "engine/stage1.onnx"))
    together = first(image_feeds(manifest.shapes, Tiles(pixels, (1, 1))))
    assert relative_error(together["importance"][1], masked.importance.numpy()) <= 1e-4


class TorchLayers(torch.nn.Module):
    """No CLS. One matrix makes queries, keys and values, with the batch as the second axis."""

    def __init__(self, norm_first=True):
        super().__init__()
        self.patches = torch.nn.Conv2d(3, 32, 8, 8)
        self.layers = torch.nn.Sequential(
            *(
                torch.nn.TransformerEncoderLayer(32, 4, 48, batch_first=True, norm_first=norm_first)
                for _ in range(3)
            )
        )

    def forward(self, x):
        return self.layers(self.patches(x).flatten(2).transpose(1, 2))


def test_pytorchs_own_layers_and_pixels_given_by_hand(command):
    model = sharpened(TorchLayers())
    saved(model, Path("given"), opset_version=17).with_name("preprocessor_config.json").unlink()
    status, _, err = command(main, "onnx", "given/model.onnx", *OPTIONS)
    assert status == 1 and "Give --processor" in err
    pixels = ["--mean", "0.4,0.5,0.6", "--std", "0.25"]
    assert command(main, "onnx", "given/model.onnx", *OPTIONS, *pixels)[0] == 0
    assert command(main, "verify", "engine", "a.png")[0] == 0

    engine = load("engine", "onnxruntime")
    assert engine.manifest.shapes.max_batch == 1
    ours = engine.encode(picture())
    levels = torch.tensor(np.array(picture().resize((64, 64), 2))) / 255
    x = model.patches(((levels - torch.tensor([0.4, 0.5, 0.6])) / 0.25).permute(2, 0, 1)[None])
    x = model.layers[0](x.flatten(2).transpose(1, 2))
    for layer in model.layers[1:]:
        x = layer(x, src_key_padding_mask=torch.tensor(~ours.keep))
    assert ours.keep.sum() == 41 and relative_error(ours.embeddings, x[0].detach().numpy()) <= 1e-4


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    return saved(dinov2(), tmp_path_factory.mktemp("onnx") / "given", output_names=["all", "cls"])


def test_another_output_in_half_precision_and_a_file_that_moved(given, command):
    pytest.importorskip("tensorrt_rtx")
    options = [*OPTIONS, "--output", "cls", "--target", "tensorrt", "--json"]
    status, out, _ = command(main, "onnx", given, *options, "--strategy", "value-mean")
    manifest = json.loads(out)["manifest"]
    assert (status, manifest["precision"], manifest["shapes"]["output_tokens"]) == (0, "fp16", 1)
    shutil.copytree(given.parent, "moved")
    assert command(main, "verify", "engine", "--model", "moved/model.onnx")[0] == 0
    assert "cannot load a language model" in command(main, "describe", "engine", "a.png")[2]


def test_analyze_takes_a_file(given, command):
    _, out, _ = command(main, "analyze", "onnx", "--model", given, "--images", ".", "--json")
    assert len(json.loads(out)["concentration"]) == 3


def without_attention(folder):
    layers = torch.nn.Conv2d(3, 4, 8, 8), torch.nn.Flatten(), torch.nn.Softmax(1)
    return saved(torch.nn.Sequential(*layers), folder)


def with_one_odd_layer(folder):
    """Its logits are capped."""
    model = onnx.load(path := saved(vit("eager"), folder))
    index, softmax = next(x for x in enumerate(model.graph.node) if x[1].op_type == "Softmax")
    capping = onnx.helper.make_node("Tanh", [softmax.input[0]], ["capped"])
    softmax.input[0] = "capped"
    model.graph.node.insert(index, capping)
    onnx.save(model, path)
    return path


def damaged(folder):
    path = saved(vit(), folder)
    path.write_bytes(path.read_bytes()[:5000])
    return path


def without_its_weights(folder):
    onnx.save(
        onnx.load(path := saved(vit(), folder)), path, save_as_external_data=True, location="w"
    )
    path.with_name("w").unlink()
    return path


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (without_attention, "Looked for ONNX's own Attention operator, and for MatMul"),
        (lambda folder: saved(TorchLayers(norm_first=False).eval(), folder), "pre-norm"),
        (lambda folder: saved(torch.nn.ReLU(), folder, torch.zeros(1, 9)), "has one input, fp32"),
        (with_one_odd_layer, "found in only 2 layers"),
        (damaged, "Cannot load"),
        (without_its_weights, "given/w"),
        (lambda folder: folder, "is not a file"),
    ],
)
def test_a_graph_that_does_not_fit_gets_one_message(command, make, message):
    status, out, err = command(main, "onnx", make(Path("given")), *OPTIONS)
    assert (status, out) == (1, "") and message in err and not Path("engine").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--out", "engine"], "focus-export analyze onnx"),
        ([*OPTIONS, "--output", "logits"], "one of ['all', 'cls']"),
        ([*OPTIONS, "--mean", "0.5"], "go together"),
        ([*OPTIONS, "--mean", "0.5", "--std", "0,1,1"], "--std is R,G,B"),
    ],
)
def test_a_mistake_gets_one_message(given, command, arguments, message):
    status, _, err = command(main, "onnx", given, *arguments)
    assert status == 1 and message in err and err.count("\n") == 1
