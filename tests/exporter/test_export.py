"""Exports of tiny checkpoints, against stock transformers and the plain statement of the method."""

import json
import sys
from contextlib import nullcontext

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from safetensors.torch import load_file

from focus_export import export as exporting
from focus_export.export import export
from focus_export.staging import save_graph
from focus_passes.editing import Ops, add_output, typed
from focus_runtime import MismatchError, UnavailableError, comparison, load
from focus_runtime.backends import openvino
from focus_runtime.backends.sessions import cpu_session
from focus_runtime.comparison import agreement
from focus_runtime.images import read_image
from focus_runtime.manifest import STAGES, read_manifest
from tests.support import checkpoints
from tests.support.checkpoints import TINY_LAYERS
from tests.support.half import in_true_half
from tests.support.pictures import picture
from tests.support.source_model import apart, assert_equals_the_source, source_results


@pytest.mark.parametrize(
    ("target", "backend"), [("cpu", "cpu"), ("cpu", "onnxruntime"), ("tensorrt", "onnxruntime")]
)
def test_fp32_equals_the_source(exported, family, target, backend):
    engine = load(folder := exported(family, target), backend)
    for seed, size in enumerate([(200, 150), (90, 400), (333, 333)]):
        assert_equals_the_source(engine, folder, picture(*size, seed))


@pytest.mark.parametrize("precision", [None, "bf16"])
def test_half_precision_is_close_to_the_source(exported, family, precision):
    if precision == "bf16":
        pytest.importorskip("openvino")
    folder = exported(family, "tensorrt", precision)
    assert read_manifest(folder).precision == (precision or "fp16")
    source, engine = source_results(folder, picture()), in_true_half(folder)
    assert apart(engine.encode(picture(), keep=source.keep), source.embeddings).cosine >= 0.999
    if precision is None:
        assert agreement(engine.encode(picture()).keep, source.keep) >= 0.97


@pytest.mark.parametrize(
    ("name", "precision", "options"),
    [
        *((n, p, {}) for n in ("llava", "smolvlm", "qwen2.5-vl") for p in ("fp32", "fp16", "bf16")),
        *((n, "fp16", {}) for n in ("llava original", "shikra", "internvl", "internvl large")),
        *((n, "fp32", {"strategy": "value-mean"}) for n in ("llava", "qwen2.5-vl")),
    ],
)
def test_tensorrt_builds_every_graph(exported, name, precision, options):
    folder = exported(name, "tensorrt", precision, **options)
    (build,) = read_manifest(folder).builds
    for graph, engine in zip(STAGES, build.stages, strict=True):
        onnx.checker.check_model(folder / graph, full_check=True)
        assert onnx.load(folder / graph).opset_import[0].version == 20
        assert engine.endswith(".engine")
        assert (folder / engine).stat().st_size > (folder / f"{graph}.data").stat().st_size / 2


def test_smolvlm_positions_are_a_plain_table_in_half_precision(models, exported):
    graph = ir.load(exported("smolvlm", "tensorrt", "fp16") / STAGES[0]).graph
    name = "model.vision_model.embeddings.position_embedding.weight"
    table = load_file(models["smolvlm"] / "model.safetensors")[name].numpy()
    (weight,) = (w for key, w in graph.initializers.items() if "position_embedding" in key)
    assert np.array_equal(weight.const_value.numpy(), table)
    assert [node.op_type for node in weight.consumers()] == ["Add"]


@pytest.fixture(scope="module")
def loud(tmp_path_factory):
    """Activations pass 256 before the norms, and 65504 after the last MLP."""
    root = tmp_path_factory.mktemp("loud")
    scales = {"layers.0.mlp.fc2.weight": 1e3, "layers.4.mlp.fc2.weight": 1e5}
    return checkpoints.write_llava(root / "llava", scales=scales)


@pytest.mark.parametrize("guarded", [True, False])
def test_overflow_is_right_in_the_default_gpu_precision_thanks_to_the_measurement(
    loud, no_gpu, tmp_path, monkeypatch, guarded
):
    pytest.importorskip("tensorrt_rtx")
    if not guarded:
        monkeypatch.setattr(exporting, "find_overflows", lambda *_: [set(), set()])
    folder = tmp_path / "engine"
    result = export("llava", folder, model=str(loud), target="tensorrt", **TINY_LAYERS)
    assert result.manifest.precision == "fp16"
    board = read_image(np.uint8(255 * (np.indices((150, 200)) // 4).sum(axis=0) % 510))
    for image in (board, picture()):
        source = source_results(folder, image)
        assert np.abs(source.features).max() > 256 and np.abs(source.stock).max() > 65504
        with nullcontext() if guarded else pytest.raises(MismatchError, match="not finite"):
            gap = apart(in_true_half(folder).encode(image, ratio=0), source.stock)
            assert gap.cosine >= 0.999 and gap.relative_error < 0.01


def test_only_the_default_precision_gives_way_to_fp32(
    models, no_gpu, tmp_path, monkeypatch, caplog
):
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setattr(comparison, "HALF", comparison.Bounds(0.97, 1e-5, 0.999))
    options = {"model": str(models["llava"]), "target": "tensorrt", **TINY_LAYERS}
    with pytest.raises(MismatchError):
        export("llava", tmp_path / "engine", precision="fp16", **options)
    assert export("llava", tmp_path / "engine", **options).manifest.precision == "fp32"
    assert "so exporting in fp32" in caplog.text


def test_the_dead_layer_and_this_machines_paths_are_left_out(exported):
    graphs = [(exported("llava") / name).read_bytes() for name in STAGES]
    assert b"layers.4." in graphs[1] and b"layers.5." not in graphs[1]
    assert not any(b"site-packages" in graph for graph in graphs)


@pytest.mark.parametrize("name", ["smolvlm2 in one tile", "llava with cls and the last layer"])
def test_sizes_and_options_come_from_the_checkpoint(tmp_path, no_gpu, name):
    if name.startswith("smolvlm"):
        checkpoint = checkpoints.write_smolvlm(tmp_path / "model", side=96, model_type="smolvlm")
        options, shape = {"max_tiles": 1, **TINY_LAYERS}, (36, 48)
    else:
        checkpoint = checkpoints.write_llava(tmp_path / "model")
        config = json.loads((checkpoint / "config.json").read_text())
        config |= {"vision_feature_layer": -1, "vision_feature_select_strategy": "full"}
        checkpoints.write_json(checkpoint / "config.json", config)
        (checkpoint / "preprocessor_config.json").unlink()
        options, shape = {"source_layers": (0, 0), "focus_layers": (2, 5), "ratio": 0}, (65, 48)
    family = name.split()[0].removesuffix("2")
    assert export(family, tmp_path / "engine", model=str(checkpoint), **options).verification.passed
    result = load(tmp_path / "engine").encode(picture())
    assert (result.embeddings.shape, result.grid) == (shape, (1, 1))


def test_a_wrong_export_fails_and_keeps_the_earlier_folder(models, copied, no_gpu, monkeypatch):
    folder = copied("llava")
    earlier = read_manifest(folder)
    # The spare slot then shows.
    monkeypatch.setattr(sys.modules["focus_passes.gather_keys"], "HIDDEN", 0.0)
    options = {"model": str(models["llava"]), "precision": "fp32", "ratio": 0.02, **TINY_LAYERS}
    with pytest.raises(MismatchError):
        export("llava", folder, **options)
    assert read_manifest(folder) == earlier and list(folder.parent.iterdir()) == [folder]


def test_what_this_machine_lacks_is_refused_before_the_model_is_sought(
    tmp_path, no_gpu, monkeypatch
):
    monkeypatch.setattr(openvino, "cpu_has_bf16", lambda: False)
    monkeypatch.setattr("focus_runtime.tensorrt_library.find_spec", lambda name: None)
    for options, message in [
        ({"target": "cuda"}, "No NVIDIA GPU"),
        ({"target": "tensorrt"}, "`tensorrt-rtx` extra"),
        ({"precision": "bf16"}, "no bf16"),
    ]:
        with pytest.raises(UnavailableError, match=message):
            export("llava", tmp_path / "engine", model="./absent", **options)
    assert not list(tmp_path.iterdir())


def test_a_graph_above_two_gigabytes(tmp_path):
    side, parts = 8192, 9  # 2.4 GB, past what one protobuf can hold
    row = typed("row", ir.DataType.INT64, [1])
    graph = ir.Graph([row], [], nodes=[], opset_imports={"": 20}, name="large")
    picked = []
    for part in range(parts):
        tensor = ir.LazyTensor(
            lambda part=part: ir.tensor(np.full((side, side), part, np.float32)),
            ir.DataType.FLOAT,
            ir.Shape([side, side]),
        )
        graph.register_initializer(table := ir.Value(name=f"table{part}", const_value=tensor))
        picked.append(Ops(graph).Gather(table, row))
    add_output(graph, Ops(graph).Concat(*picked, axis=0), "rows", ir.DataType.FLOAT, [parts, side])
    save_graph(ir.Model(graph, ir_version=9), tmp_path / "large.onnx")
    (rows,) = cpu_session(tmp_path / "large.onnx").run(None, {"row": np.array([side - 1])})
    size = (tmp_path / "large.onnx.data").stat().st_size
    (tmp_path / "large.onnx.data").unlink()
    assert size > 2**31 and rows[:, -1].tolist() == list(range(parts))
