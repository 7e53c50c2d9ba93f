"""The sample images that break other tools, through every family and both hosts."""

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from focus_export import export as exporting
from focus_runtime import BatchError, load
from focus_runtime.images import read_image
from focus_runtime.masking import Masking
from tests.cpp.conftest import built, installed, start  # noqa: F401
from tests.support import checkpoints, layouts
from tests.support.cpp_host import HostError
from tests.support.half import in_true_half
from tests.support.pictures import assert_same_result, picture
from tests.support.source_model import apart, source_results

ENCODERS = ["llava", "shikra", "qwen2.5-vl", "internvl", "smolvlm"]
DECODERS = {"mmada": {"max_pixels": 128 * 128}, "lumina": {"max_pixels": 128 * 128}}
EXACT = {"transparent.png": "clean.png", "grey-16.png": "grey-8.png"}
LOSSY = ["exif-6.jpg", "cmyk.jpg", "webp-named.JPG"]
ODD = [
    "thin-257x27.png",
    "thin-31x639.png",
    "one-pixel.png",
    "black.png",
    "checkerboard.png",
    "stripes.png",
]


@pytest.fixture
def images(shared, tmp_path):
    """By name: those that can be read, and those that cannot."""
    (tmp_path / "empty.png").touch()
    (tmp_path / "text.jpg").write_text("not a photo")
    sound = {name: shared / "images" / name for name in (*EXACT, *EXACT.values(), *LOSSY, *ODD)}
    return sound, [shared / "images/truncated.jpg", tmp_path / "empty.png", tmp_path / "text.jpg"]


def in_a_batch(run, images):
    sound, broken = images
    with pytest.raises(BatchError) as caught:
        run([*broken, *sound.values()])
    errors, results = caught.value.results[:3], caught.value.results[3:]
    assert all(path.name in str(error) for path, error in zip(broken, errors, strict=True))
    return dict(zip(sound, results, strict=True))


def assert_lossy_files_look_clean(pixels, sound):
    for name in LOSSY:
        assert np.abs(pixels(sound[name]) - pixels(sound["clean.png"]).astype(int)).mean() <= 2


@pytest.mark.parametrize("name", ENCODERS)
def test_an_encoder(exported, images, name):
    engine = load(exported(name), "onnxruntime")
    results, shapes = in_a_batch(engine.encode, images), engine.manifest.shapes
    for file, like in EXACT.items():
        assert_same_result(results[file], results[like])
    assert_lossy_files_look_clean(lambda path: engine.prepare(path).pixels, images[0])
    for result in results.values():
        tiles, tokens = result.keep.shape
        spare = result.keep.sum(axis=1) - Masking("dpp", engine.recipe.ratio).count(tokens)
        assert np.isfinite(result.embeddings).all() and len(
            result.embeddings
        ) == tiles * shapes.outputs_for(tokens)
        assert spare.min() >= 0 and (
            shapes.any_size or spare.max() <= shapes.has_cls
        )  # windows add some


@pytest.mark.parametrize("name", DECODERS)
def test_a_decoder(exported, images, name):
    engine = load(exported(name, **DECODERS[name]), "onnxruntime")
    results = in_a_batch(
        lambda paths: engine.generate(paths, "What?", length=2, stop=False), images
    )
    assert all(np.array_equal(results[file].ids, results[like].ids) for file, like in EXACT.items())
    assert all(len(answer.ids) == 2 for answer in results.values())
    assert_lossy_files_look_clean(engine.prepare, images[0])


@pytest.mark.parametrize("name", [*ENCODERS, *DECODERS])
def test_the_cpp_host_gives_pythons_results(exported, images, installed, name):  # noqa: F811
    engine = load(folder := exported(name, **DECODERS.get(name, {})), "onnxruntime")
    installed.load(folder)
    for path in images[0].values():
        if name in DECODERS:
            assert np.array_equal(installed.prepare(path)[0], engine.prepare(path).ravel())
        else:
            assert_same_result(installed.encode(path), engine.encode(path))
    for path in images[1]:
        with pytest.raises(HostError, match=path.name):
            installed.prepare(path)
    for size in [(224, 112), (140, 168), (168, 168)] * (name == "qwen2.5-vl"):  # partial windows
        assert_same_result(installed.encode(picture(*size)), engine.encode(picture(*size)))


@pytest.mark.parametrize(
    ("name", "write"),
    [("smolvlm", checkpoints.write_smolvlm), ("internvl", layouts.write_internvl)],
)
def test_loud_weights_in_the_default_gpu_precision(
    shared, tmp_path, no_gpu, monkeypatch, name, write
):
    """LLaVA's tower, which is Shikra's too, and Qwen's have tests of their own."""
    monkeypatch.setattr("focus_export.publishing.build_engines", lambda _: None)
    pytest.importorskip("tensorrt_rtx")
    model, found, find = write(tmp_path / "model"), [], exporting.find_overflows
    for shard in model.glob("*.safetensors"):
        tensors = {key: x.float() for key, x in load_file(shard).items()}
        for key, x in tensors.items():
            x *= {"0.mlp.fc2.weight": 1e3, "5.mlp.fc2.weight": 1e5}.get(key[-16:], 1)
        save_file(tensors, shard, {"format": "pt"})
    monkeypatch.setattr(
        exporting, "find_overflows", lambda *given: found.extend(find(*given)) or found
    )
    folder = tmp_path / "engine"
    options = {"model": str(model), "target": "tensorrt", "max_tiles": 1, **checkpoints.TINY_LAYERS}
    assert exporting.export(name, folder, **options).manifest.precision == "fp16"
    source = source_results(folder, board := read_image(shared / "images/checkerboard.png"))
    assert found[1] and np.abs(source.features).max() > 256
    assert (
        apart(in_true_half(folder).encode(board, keep=source.keep), source.embeddings).cosine
        >= 0.999
    )
