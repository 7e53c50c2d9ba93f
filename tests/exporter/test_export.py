"""Exports of tiny checkpoints, against stock transformers and the plain statement of the method."""

import json

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
import transformers
from safetensors.torch import load_file

from focus_export import export as exporting
from focus_export import reference
from focus_export.export import export
from focus_export.families import get_family
from focus_export.staging import save_graph
from focus_passes.editing import Ops, add_output, typed
from focus_runtime import MismatchError, UnavailableError, comparison, load
from focus_runtime.backends import openvino
from focus_runtime.backends.sessions import cpu_session
from focus_runtime.comparison import agreement, distance
from focus_runtime.images import read_image
from focus_runtime.manifest import STAGES, read_manifest
from focus_runtime.selection import all_slots, kept_count
from tests.support import checkpoints
from tests.support.checkpoints import TINY_LAYERS
from tests.support.half import rounding_session
from tests.support.pictures import picture


def source_results(family, checkpoint, folder, image):
    """Masked and stock, from the whole model as transformers itself loads it."""
    manifest = read_manifest(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        checkpoint, dtype=torch.float32
    )
    processor = transformers.AutoImageProcessor.from_pretrained(checkpoint, backend="pil")
    pixels = processor(images=[image], return_tensors="pt")["pixel_values"]
    arguments = (get_family(family), model.model, pixels.flatten(0, -4))
    count = kept_count(manifest.recipe.ratio, manifest.shapes.tokens)
    masked = reference.encode_masked(*arguments, manifest.recipe, count)
    return masked, reference.encode_stock(*arguments).numpy()


@pytest.mark.parametrize(
    ("target", "backend"), [("cpu", "cpu"), ("cpu", "onnxruntime"), ("tensorrt", "onnxruntime")]
)
def test_fp32_equals_the_source(models, exported, family, target, backend):
    folder = exported(family, target)
    engine = load(folder, backend)
    for seed, size in enumerate([(200, 150), (90, 400), (333, 333)]):
        image = picture(*size, seed)
        masked, stock = source_results(family, models[family], folder, image)
        ours = engine.encode(image)
        assert np.array_equal(ours.keep, masked.keep)
        embeddings = ours.embeddings.reshape(stock.shape)
        assert distance(embeddings, masked.embeddings.numpy()).relative_error <= 1e-4
        assert distance(embeddings, stock).relative_error > 0.01  # so the check above can fail
        unmasked = engine.encode(image, ratio=0).embeddings.reshape(stock.shape)
        assert distance(unmasked, stock).relative_error <= 1e-4


def in_true_half(folder, image, keep=None):
    """The kept tokens and the embeddings under `keep`, with a GPU's rounding and overflow."""
    manifest, (first, second) = (
        read_manifest(folder),
        (rounding_session(folder / n) for n in STAGES),
    )
    shapes = manifest.shapes
    pixels = load(folder, "cpu").prepare(image).pixels
    features, importance = first.run(None, {"pixels": pixels})
    count = kept_count(manifest.recipe.ratio, shapes.tokens)
    selection = cpu_session(folder / "selection.onnx")
    selected = np.zeros(importance.shape, bool)
    for row, q, f in zip(selected, importance, features, strict=True):
        (slots,) = selection.run(None, {"importance": q, "features": f, "count": np.array([count])})
        row[slots[slots >= 0]] = True
    slots = all_slots(len(pixels), shapes.tokens)
    if keep is not None:
        slots = np.sort(np.where(keep, slots, -1))[:, -(count + shapes.has_cls) :].copy()
    return selected, second.run(None, {"features": features, "slots": slots})[0]


@pytest.mark.parametrize("precision", [None, "bf16"])
def test_half_precision_is_close_to_the_source(models, exported, family, precision):
    if precision == "bf16":
        pytest.importorskip("openvino")
    folder = exported(family, "tensorrt", precision)
    assert read_manifest(folder).precision == (precision or "fp16")
    masked, _ = source_results(family, models[family], folder, picture())
    keep, embeddings = in_true_half(folder, picture(), masked.keep.numpy())
    assert distance(embeddings, masked.embeddings.numpy()).cosine >= 0.999
    if precision is None:
        assert agreement(keep, masked.keep.numpy()) >= 0.97


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_tensorrt_builds_every_graph(exported, family, precision):
    folder = exported(family, "tensorrt", precision)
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
        masked, stock = source_results("llava", loud, folder, image)
        assert masked.features.abs().max() > 256 and np.abs(stock).max() > 65504
        apart = distance(in_true_half(folder, image)[1], stock)
        assert (apart.cosine >= 0.999 and apart.relative_error < 0.01) == guarded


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
    monkeypatch.setattr("focus_passes.mask_input.HIDDEN", 0.0)  # the spare slot then shows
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
