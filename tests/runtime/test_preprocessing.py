"""Tiles against transformers' Pillow processors, at the real models' sizes."""

from types import SimpleNamespace

import numpy as np
import pytest
import transformers
from PIL import Image
from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import get_optimal_tiled_canvas
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from focus_export.families import get_family
from focus_export.families.shikra import WhitePadding
from focus_runtime import ImageError, resizing
from focus_runtime.images import read_image
from focus_runtime.preprocessing import Area, Cover, Grid, Pad, Preprocessing, prepare
from tests.support.pictures import picture

CLIP = {"size": {"shortest_edge": 336}, "crop_size": {"height": 336, "width": 336}}
SMOL = {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}}
INTERN = {"size": {"height": 448, "width": 448}, "crop_to_patches": True}
CASES = {
    "llava": ("llava", transformers.CLIPImageProcessorPil, CLIP, 336, None),
    "padded": ("llava", transformers.LlavaImageProcessorPil, CLIP | {"do_pad": True}, 336, None),
    "smolvlm": ("smolvlm", transformers.Idefics3ImageProcessorPil, SMOL, 512, None),
    "smolvlm2": ("smolvlm", transformers.SmolVLMImageProcessorPil, SMOL, 512, 10),
    "internvl": ("internvl", transformers.GotOcr2ImageProcessorPil, INTERN, 448, None),
    "internvl in 7": ("internvl", transformers.GotOcr2ImageProcessorPil, INTERN, 448, 7),
    "shikra": ("shikra", WhitePadding, CLIP | {"do_pad": True}, 336, None),
    "one tile": ("smolvlm", transformers.Idefics3ImageProcessorPil, SMOL, 512, 1),
}


def compare(case, image):
    """The largest difference in levels."""
    name, kind, settings, side, max_tiles = CASES[case]
    family, processor = get_family(name), kind(**settings)
    if max_tiles:
        family.limit_tiles(processor, max_tiles)
    tiles = prepare(image, Preprocessing(family.steps(processor), int(processor.resample)), side)
    options = {"return_row_col_info": True} if name == "smolvlm" else {}
    theirs = processor(images=[image], do_rescale=False, do_normalize=False, **options)
    if options:
        assert tiles.grid == (theirs["rows"][0][0] or 1, theirs["cols"][0][0] or 1)
    expected = np.reshape(theirs["pixel_values"], (-1, 3, side, side)).transpose(0, 2, 3, 1)
    assert tiles.pixels.shape == expected.shape
    return np.abs(tiles.pixels - expected.astype(np.int16)).max()


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    "size", [(640, 480), (427, 640), (333, 333), (1, 1), (257, 27), (31, 639), (2500, 1251)]
)
def test_pixels_are_identical(case, size):
    assert compare(case, picture(*size)) == 0


@pytest.mark.parametrize("case", CASES)
def test_stripes(shared, case):
    assert compare(case, read_image(shared / "images/stripes.png")) == 0


@pytest.mark.parametrize("case", ["llava", "smolvlm"])
@pytest.mark.parametrize("size", [(3, 700), (701, 4), (1, 300), (21, 3001)])
def test_slivers_are_within_one_level(case, size):
    assert compare(case, picture(*size)) <= 1


def test_a_sliver_is_never_blown_up():
    sliver = Image.new("RGB", (1, 1_000_000), "red")  # 450 GB if it were scaled whole
    assert (prepare(sliver, Preprocessing((Cover(336, 336),), 3), 336).pixels == (255, 0, 0)).all()
    with pytest.raises(ImageError, match="pads up to"):
        Pad((0, 0, 0)).apply(sliver, 3)


@pytest.mark.parametrize(("max_tiles", "most"), [(1, 1), (4, 1), (5, 5), (16, 10), (99, 17)])
def test_max_tiles_is_a_bound(max_tiles, most):
    family, processor = get_family("smolvlm"), transformers.Idefics3ImageProcessorPil(**SMOL)
    family.limit_tiles(processor, max_tiles)
    assert Preprocessing(family.steps(processor), 1).most_tiles(512) == most


def test_resizing_in_strips_equals_pillow(monkeypatch):
    monkeypatch.setattr(resizing, "_cores", lambda: 5)
    monkeypatch.setattr(resizing, "PIXELS_PER_THREAD", 1)
    random = np.random.default_rng(0)
    for _ in range(600):
        width, height, *size = np.exp(random.uniform(0, 6.5, 4)).astype(int).tolist()
        image, resample = picture(width, height), int(random.integers(0, 6))
        ours = resizing.resize(image, tuple(size), resample)
        assert ours == image.resize(size, resample), (image.size, size, resample)


def random_sizes(count):
    return np.exp(np.random.default_rng(0).uniform(0, 9.5, (count, 2))).astype(int).tolist()


@pytest.mark.parametrize(
    "limits", [(3136, 12845056), (3136, 50176), (784, 784), (200704, 200704), (200704, 1003520)]
)
def test_qwens_sizes_are_transformers_and_within_the_engines_limits(limits):
    step = Area(28, *limits)
    longest = {short: long for long, short in step.largest_sizes()}
    for width, height in random_sizes(20000):
        size = step.size_for((width, height))
        assert min(size) > 0 and max(size) <= longest[min(size)]
        if max(width, height) <= 200 * min(width, height):
            assert size[::-1] == smart_resize(height, width, 28, *limits)


def test_qwens_patches_are_transformers(shared):
    family, processor = get_family("qwen2.5-vl"), transformers.Qwen2VLImageProcessorPil()
    steps = Preprocessing(family.steps(processor), int(processor.resample))
    for image in (read_image(shared / "images/stripes.png"), picture(1, 1), picture(2500, 1251)):
        batch = processor([image], do_rescale=False, do_normalize=False, return_tensors="pt")
        ours, theirs = prepare(image, steps, 14), family.levels(processor, batch)
        assert ours.grid == theirs.grid and np.array_equal(ours.pixels, theirs.pixels)


def test_internvls_grids_are_transformers(monkeypatch):
    monkeypatch.setattr("focus_runtime.preprocessing.resize", lambda _, size, __: size)
    ties = [
        (n * w, n * h) for w, h in [(1, 1), (2, 1), (5, 4), (7, 4)] for n in range(50, 1500, 50)
    ]
    for width, height in [*random_sizes(2000), *ties]:
        columns, rows = get_optimal_tiled_canvas((height, width), (448, 448), 1, 12)
        image = SimpleNamespace(width=width, height=height)
        assert Grid(448, 1, 12).apply(image, 3) == (448 * columns, 448 * rows)
