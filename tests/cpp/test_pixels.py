"""Decoding and preprocessing in C++, against Pillow's levels."""

import io

import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image

from focus_runtime.folder import write_manifest
from focus_runtime.images import read_image
from focus_runtime.manifest import read_manifest
from focus_runtime.preprocessing import Cover, Nearest, Pad, Preprocessing, Stretch, prepare
from tests.support.cpp_host import BAD_ARGUMENT, BAD_FILE
from tests.support.pictures import picture

SIZES = [(640, 480), (427, 640), (333, 333), (1, 1), (257, 27), (31, 639), (1301, 1051), (64, 64)]


def random_sizes(count, seed=0):
    return np.exp(np.random.default_rng(seed).uniform(0, 6, (count, 2))).astype(int).tolist()


def assert_same_pixels(host, manifest, image, most=0, **options):
    pixels, grid = host.prepare(image, **options)
    if tokenizer := getattr(manifest, "image_tokenizer", None):
        expected = np.asarray(tokenizer.preprocessing.apply(image))
        assert grid == expected.shape[:2]
    else:
        tiles = prepare(image, manifest.preprocessing, manifest.shapes.square_size)
        expected = tiles.pixels
        assert grid == tiles.grid
    assert np.abs(pixels.astype(int) - expected.ravel()).max() <= most, image.size


@pytest.mark.parametrize(
    "name", ["llava", "shikra", "qwen2.5-vl", "internvl", "smolvlm", "mmada", "lumina"]
)
def test_every_familys_pixels_are_pythons(exported, installed, name):
    installed.load(exported(name))
    manifest = read_manifest(exported(name))
    for n, size in enumerate([*SIZES, *random_sizes(20)]):
        assert_same_pixels(
            installed,
            manifest,
            picture(*size),
            most=int(max(size) > 60 * min(size)),
            bgr=n % 2,
            gap=n % 5,
        )


@pytest.mark.parametrize("resample", range(6))
def test_every_filter_and_kind_of_crop(copied, host, resample):
    manifest = read_manifest(folder := copied("llava"))
    side = manifest.shapes.tile_size
    for n, steps in enumerate(
        [
            (Pad((10, 120, 250)), Stretch(3 * side)),
            (Cover(side + 7, side, round_offset=True),),
            (Cover(side - 5, side),),  # black borders
            (Nearest(((side, 2 * side), (2 * side, side), (side, side))),),
        ]
    ):
        write_manifest(
            folder, manifest := replace(manifest, preprocessing=Preprocessing(steps, resample))
        )
        host.load(folder)
        for size in random_sizes(12, seed=4 * resample + n):
            assert_same_pixels(host, manifest, picture(*size), bgr=True, gap=1)


def test_the_sample_images(exported, host, shared, refused):
    host.load(exported("smolvlm"))
    manifest = read_manifest(exported("smolvlm"))
    for path in [*(shared / "images").iterdir(), *sorted((shared / "coco/val2017").iterdir())[:4]]:
        if path.name == "truncated.jpg":
            with refused(BAD_FILE, r"truncated\.jpg.*cut short"):
                host.read(path)
            continue
        image = read_image(path)
        assert np.array_equal(host.read(path), image), path.name
        assert_same_pixels(host, manifest, image)


def test_a_sliver_is_never_blown_up(exported, installed, refused):
    sliver = Image.new("RGB", (1, 1_000_000), "red")
    installed.load(exported("llava"))
    assert (installed.prepare(sliver)[0].reshape(-1, 3) == (255, 0, 0)).all()
    installed.load(exported("shikra"))
    with refused(BAD_ARGUMENT, "pads up to"):
        installed.prepare(sliver)


def saved_in_many_ways():
    image = picture(53, 37)
    clear = image.copy()
    clear.putalpha(picture(53, 37, seed=1).convert("L"))
    deep = Image.fromarray(np.random.default_rng(0).integers(0, 65536, (37, 53), np.uint16))
    yield from ((image.convert(mode), "JPEG", {}) for mode in ("RGB", "L", "CMYK"))
    yield image, "JPEG", {"progressive": True, "subsampling": 0}
    yield from ((image.convert(mode), "PNG", {}) for mode in ("RGB", "L", "1", "P"))
    yield from ((clear.convert(mode), "PNG", {}) for mode in ("RGBA", "LA", "P"))
    yield image, "PNG", {"transparency": image.getpixel((3, 3))}
    yield deep, "PNG", {}
    yield deep, "PNG", {"transparency": deep.getpixel((3, 3))}
    yield image, "WEBP", {}
    yield clear, "WEBP", {"lossless": True}
    for kind in ("PNG", "WEBP"):
        yield image, kind, {"save_all": True, "append_images": [picture(53, 37, seed=2)]}
    for orientation in range(10):
        (exif := Image.Exif())[0x0112] = orientation
        yield from ((image, kind, {"exif": exif}) for kind in ("JPEG", "PNG", "WEBP"))


def test_files_are_read_as_python_reads_them(host, tmp_path):
    path = tmp_path / "a photo é"
    for image, kind, options in saved_in_many_ways():
        image.save(path, kind, **options)
        assert np.array_equal(host.read(path), read_image(path)), (image.mode, kind, options)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_file_that_is_cut_short_is_refused(host, refused, tmp_path, kind):
    picture(53, 37).save(whole := io.BytesIO(), kind)
    for length in range(0, whole.tell() - 4, whole.tell() // 40):
        (path := tmp_path / "cut").write_bytes(whole.getvalue()[:length])
        with refused(BAD_FILE, "Cannot read .*cut"):
            host.read(path)


def test_what_is_no_picture_is_refused(host, refused, tmp_path):
    picture().save(tmp_path / "other.tiff")
    Image.new("1", (20000, 20000)).save(tmp_path / "huge.png")
    reasons = {
        "other.tiff": "none of JPEG",
        "huge.png": "268 megapixels",
        "absent": "No such",
        "": "not a file",
    }
    for name, reason in reasons.items():
        with refused(BAD_FILE, reason):
            host.read(tmp_path / name)
