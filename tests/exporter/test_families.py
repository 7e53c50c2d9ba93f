"""Qwen2.5-VL, InternVL, Shikra and LLaVA's original layout, on tiny random checkpoints."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from PIL import ImageOps
from safetensors.torch import load_file, save_file
from torch.nn import functional

from focus_export.describe import describe
from focus_export.export import export
from focus_export.opening import open_source
from focus_export.verify import verify
from focus_runtime import FocusError, load
from focus_runtime.images import read_image
from focus_runtime.selection import kept_count
from tests.support import layouts
from tests.support.checkpoints import TINY_LAYERS, write_json
from tests.support.half import in_true_half
from tests.support.pictures import picture
from tests.support.source_model import apart, assert_equals_the_source, source_results

QWEN = "qwen2.5-vl"


def test_qwen_at_every_size_from_one_export(exported, backend):
    """Whole and partial windows, one window, slivers, and more queries than one chunk."""
    engine = load(folder := exported(QWEN), backend)
    sizes = [(224, 112), (140, 168), (168, 168), (56, 56), (257, 27), (31, 639), (450, 330)]
    for seed, size in enumerate(sizes):
        ours, source = assert_equals_the_source(engine, folder, picture(*size, seed))
        assert [1, *ours.grid] == source.inputs[0]["image_grid_thw"][0].tolist()
        assert ours.embeddings.shape == (ours.keep.size // 4, 48)
    assert ours.keep.sum() > 4 * engine.manifest.shapes.width  # so most were filled by importance


def test_an_emptied_window_gets_its_most_important_token_back(exported, backend):
    engine, image = load(folder := exported(QWEN), backend), picture(252, 168)
    ours, source = assert_equals_the_source(engine, folder, image, ratio=1)
    keep, importance = ours.keep.reshape(12, 18), source.importance.reshape(12, 18)
    assert kept_count(1, keep.size) == 1 and keep.sum() == 6
    for window in (np.s_[y : y + 8, x : x + 8] for y in (0, 8) for x in (0, 8, 16)):
        assert importance[window][keep[window]].tolist() == [importance[window].max()]


def test_a_large_image_needs_no_whole_attention_matrix(exported, backend):
    code = f"""
import focus_runtime, numpy, re
def peak():
    return 1024 * int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
engine = focus_runtime.load({str(exported(QWEN))!r}, {backend!r})
before = peak()
result = engine.encode(numpy.random.default_rng(0).integers(0, 256, (1568, 1568, 3), "uint8"))
print(result.keep.size, peak() - before)
"""
    tokens, growth = map(int, subprocess.check_output([sys.executable, "-c", code]).split())
    assert tokens == 12544 and growth < 4 * tokens**2  # one head's matrix, of four


@pytest.mark.parametrize(("asked", "precision"), [(None, "bf16"), ("fp16", "fp16")])
def test_qwen_does_not_overflow(tmp_path, no_gpu, has_openvino, asked, precision):
    """Activations pass 256 before the norms, and 65504 after the last MLP."""
    pytest.importorskip("tensorrt_rtx")
    scales = {"blocks.0.mlp.down_proj.weight": 1e3, "blocks.5.mlp.down_proj.weight": 1e5}
    model, folder = layouts.write_qwen(tmp_path / "model", scales=scales), tmp_path / "engine"
    options = {"model": str(model), "target": "tensorrt", "precision": asked, **TINY_LAYERS}
    assert export(QWEN, folder, **options).manifest.precision == precision
    tower = transformers.AutoModel.from_pretrained(model, dtype=torch.float32).visual
    board = read_image(np.uint8(255 * (np.indices((150, 200)) // 4).sum(axis=0) % 510))
    for image in (board, picture()):
        source = source_results(folder, image)
        last = tower(*source.inputs[0].values()).last_hidden_state
        assert np.abs(source.features).max() > 256 and last.abs().max() > 65504
        ours = in_true_half(folder).encode(image, keep=source.keep)
        assert apart(ours, source.embeddings).cosine >= 0.999


def test_max_pixels_bounds_an_image_and_verify_knows_it(exported, tmp_path):
    folder = exported(QWEN, "tensorrt")
    picture(2000, 1000).save(tmp_path / "large.png")
    assert load(folder, "cpu").encode(tmp_path / "large.png").grid == (34, 70)
    assert verify(folder, [tmp_path / "large.png"], backend="cpu").passed


def test_internvl_from_one_to_twelve_tiles(exported):
    engine = load(folder := exported("internvl hf"), "cpu")
    for tiles in range(1, 13):
        rows = max(n for n in (1, 2, 3) if tiles % n == 0 and n * n <= tiles)
        image = picture(100 * tiles // rows, 100 * rows, tiles)
        ours, _ = assert_equals_the_source(engine, folder, image)
        assert ours.grid == (rows, tiles // rows) and len(ours.keep) == tiles + (tiles > 1)


@pytest.mark.parametrize("name", ["internvl", "internvl large", "shikra", "llava original"])
def test_original_layouts_are_masked_as_stated(exported, name):
    folder = exported(name, "tensorrt", "fp16")
    source = source_results(folder, picture())
    ours = in_true_half(folder).encode(picture(), keep=source.keep)
    assert apart(ours, source.embeddings).cosine >= 0.999
    assert_equals_the_source(load(exported(name), "cpu"), exported(name), picture())


def normalised(images, mean, std):
    levels = torch.tensor(np.stack(images)) / 255
    return ((levels - torch.tensor(mean)) / torch.tensor(std)).permute(0, 3, 1, 2)


@pytest.mark.parametrize("name", ["internvl", "internvl large"])
def test_internvls_own_tensors_mean_what_its_modules_do_with_them(models, exported, name):
    """From the checkpoint's own names, with nothing of transformers'."""
    weights = {
        key.removeprefix("vision_model."): tensor.float()
        for shard in models[name].glob("*.safetensors")
        for key, tensor in load_file(shard).items()
    }

    def linear(x, key):
        return functional.linear(x, weights[f"{key}.weight"], weights.get(f"{key}.bias"))

    def norm(x, key, eps=1e-6):
        if f"{key}.weight" not in weights:
            return x
        if (bias := weights.get(f"{key}.bias")) is None:
            return functional.rms_norm(x, x.shape[-1:], weights[f"{key}.weight"], eps)
        return functional.layer_norm(x, x.shape[-1:], weights[f"{key}.weight"], bias, eps)

    image = picture(300, 140)
    wide = image.resize((224, 112))
    tiles = [wide.crop((0, 0, 112, 112)), wide.crop((112, 0, 224, 112)), image.resize((112, 112))]
    x = normalised(tiles, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    kernel = (weights[f"embeddings.patch_embedding.{part}"] for part in ("weight", "bias"))
    x = functional.conv2d(x, *kernel, stride=14).flatten(2).mT
    x = torch.cat([weights["embeddings.class_embedding"].expand(3, 1, -1), x], 1)
    x = x + weights["embeddings.position_embedding"]
    for at in (f"encoder.layers.{number}" for number in range(6)):
        q, k, v = linear(norm(x, f"{at}.norm1"), f"{at}.attn.qkv").chunk(3, -1)
        q, k = norm(q, f"{at}.attn.q_norm"), norm(k, f"{at}.attn.k_norm")
        heads = (part.unflatten(2, (4, -1)).transpose(1, 2) for part in (q, k, v))
        mixed = functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        x = x + linear(mixed, f"{at}.attn.proj") * weights[f"{at}.ls1"]
        inner = functional.gelu(linear(norm(x, f"{at}.norm2"), f"{at}.mlp.fc1"))
        x = x + linear(inner, f"{at}.mlp.fc2") * weights[f"{at}.ls2"]
    squares = x[:, 1:].reshape(3, 4, 2, 4, 2, -1).transpose(2, 3).reshape(3, 16, -1)
    expected = linear(functional.gelu(linear(norm(squares, "mlp1.0", 1e-5), "mlp1.1")), "mlp1.3")
    ours = load(exported(name), "cpu").encode(image, ratio=0)
    assert apart(ours, expected.numpy()).relative_error <= 1e-4


@pytest.mark.parametrize(
    ("name", "colour"), [("shikra", (255, 255, 255)), ("llava original", (122, 116, 104))]
)
def test_a_tower_apart_and_its_projector(models, exported, name, colour):
    tower = transformers.CLIPVisionModel.from_pretrained(models[name] / "clip")
    shard = torch.load(models[name] / "pytorch_model-00002-of-00002.bin")
    layers = [tensor.float() for key, tensor in shard.items() if "mm_projector" in key]
    image = picture(200, 120)
    square = ImageOps.expand(image, (0, 40), colour).resize((112, 112))
    settings = transformers.CLIPImageProcessorPil()
    pixels = normalised([square], settings.image_mean, settings.image_std)
    with torch.no_grad():
        x = tower(pixels, output_hidden_states=True).hidden_states[-2][:, 1:]
    x = functional.linear(x, *layers[:2])
    x = functional.linear(functional.gelu(x), *layers[2:]) if layers[2:] else x
    ours = load(exported(name), "cpu").encode(image, ratio=0)
    assert apart(ours, x.numpy()).relative_error <= 1e-4


def edit_config(folder, **changes):
    write_json(folder / "config.json", json.loads((folder / "config.json").read_text()) | changes)


def test_a_tower_that_is_elsewhere_is_given_and_remembered(models, tmp_path, no_gpu):
    model = shutil.copytree(models["shikra"], tmp_path / "model")
    tower = (model / "clip").rename(tmp_path / "tower")
    edit_config(model, mm_vision_tower="/data/clip")
    options = {"model": str(model), **TINY_LAYERS}
    with pytest.raises(FocusError, match=r"/data/clip is not a folder\. Give --vision-tower"):
        export("shikra", tmp_path / "engine", **options)
    export("shikra", tmp_path / "engine", vision_tower=str(tower), verify=False, **options)
    assert verify(tmp_path / "engine").passed
    assert verify(tmp_path / "engine", vision_tower=str(tower.rename(tmp_path / "moved"))).passed


def test_a_fine_tuned_tower_in_the_checkpoint_is_the_one_used(models, tmp_path):
    model = shutil.copytree(models["llava original"], tmp_path / "model")
    tensors = torch.load(model / "pytorch_model-00002-of-00002.bin")
    for name, tensor in torch.load(model / "clip/pytorch_model.bin").items():
        if name.startswith("vision_model.") and tensor.is_floating_point():
            tensors[f"model.vision_tower.vision_tower.{name}"] = torch.full_like(tensor, 7)
    torch.save(tensors, model / "pytorch_model.bin")
    tower = open_source("llava", str(model)).load().model.vision_tower
    assert all((weight == 7).all() for weight in tower.parameters())


@pytest.mark.parametrize("fault", ["lacks", "has no place for"])
@pytest.mark.parametrize(
    ("name", "file", "tensor"),
    [
        ("internvl", "model-00001-of-00003.safetensors", "vision_model.encoder.layers.2.ls1"),
        ("internvl", "model-00003-of-00003.safetensors", "mlp1.3.bias"),
        ("internvl hf", "model-00001-of-00001.safetensors", "vision_tower.embeddings.cls_token"),
        (QWEN, "model-00001-of-00002.safetensors", "visual.merger.ln_q.weight"),
        ("shikra", "pytorch_model-00002-of-00002.bin", "model.mm_projector.bias"),
        ("llava original", "pytorch_model-00002-of-00002.bin", "model.mm_projector.2.bias"),
        ("llava original", "clip/pytorch_model.bin", "vision_model.pre_layrnorm.bias"),
    ],
)
def test_a_tensor_that_is_missing_or_left_over(models, tmp_path, name, file, tensor, fault):
    model = shutil.copytree(models[name], tmp_path / "model")
    read, save = (torch.load, torch.save) if file.endswith("bin") else (load_file, save_file)
    tensors = {key: value.clone() for key, value in read(model / file).items()}
    if fault == "lacks":
        del tensors[tensor]
    else:
        tensors[f"{tensor}_extra"] = torch.ones(1)
    save(tensors, model / file)
    tower = {"vision_tower": str(model / "clip")} if (model / "clip").exists() else {}
    with pytest.raises(FocusError, match=fault):
        open_source(name.split()[0], str(model), **tower).load()


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("internvl", {"ps_version": "v1"}, "has ps_version 'v1'"),
        ("internvl", {"llm_config": {}}, "hidden_size"),
        ("llava original", {"image_aspect_ratio": "anyres"}, "anyres.*image_aspect_ratio"),
        ("llava original", {"mm_projector_type": "resampler"}, "resampler.*mm_projector_type"),
    ],
)
def test_a_variant_that_is_built_otherwise_is_refused(models, tmp_path, name, changes, message):
    edit_config(model := shutil.copytree(models[name], tmp_path / "model"), **changes)
    with pytest.raises(FocusError, match=message):
        open_source(name.split()[0], str(model))


@pytest.mark.parametrize("name", [QWEN, "internvl", "shikra", "llava original"])
def test_odd_images_give_an_embedding(shared, exported, name):
    engine = load(exported(name), "cpu")
    names = ["thin-257x27", "thin-31x639", "one-pixel", "black", "checkerboard"]
    images = [*(shared / f"images/{name}.png" for name in names), picture(3000, 2)]
    for result in engine.encode(images):
        assert len(result.embeddings) and np.isfinite(result.embeddings).all()


@pytest.mark.parametrize("name", [QWEN, "internvl hf"])
def test_describe_without_masking_is_transformers_own_answer(models, exported, tmp_path, name):
    image = picture(220, 120)
    image.save(tmp_path / "a.png")
    answers = describe(exported(name), tmp_path / "a.png", "What?", max_new_tokens=12, ratio=0.95)
    source = source_results(exported(name), image)
    count = source.stock.shape[0] * source.stock.shape[1]
    marks = f"<|vision_start|>{'<|image_pad|>' * count}<|vision_end|>"
    marks = marks if name == QWEN else f"<img>{'<IMG_CONTEXT>' * count}</img>\n"
    tokenizer = transformers.AutoTokenizer.from_pretrained(models[name])
    ids = tokenizer(f"USER: {marks}What? ASSISTANT:", return_tensors="pt")["input_ids"]
    inputs = {key: torch.cat([tile[key] for tile in source.inputs]) for key in source.inputs[0]}
    inputs |= {"mm_token_type_ids": (ids == 259).int()} if name == QWEN else {}
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        models[name], dtype=torch.float32
    )
    tokens = model.generate(ids, **inputs, do_sample=False, max_new_tokens=12)[0, ids.shape[1] :]
    expected = tokenizer.decode(tokens, skip_special_tokens=True).strip()
    assert answers.unmasked == expected != answers.masked


def test_describe_says_when_there_is_no_language_model_to_load(exported, tmp_path):
    picture().save(tmp_path / "a.png")
    with pytest.raises(FocusError, match="transformers' own layout"):
        describe(exported("internvl"), tmp_path / "a.png", "What?", max_new_tokens=1)
