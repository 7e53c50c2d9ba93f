"""Files as users save them."""

import numpy as np
import pytest
from PIL import Image

from focus_runtime import ImageError, load
from focus_runtime.images import read_image
from tests.support.pictures import picture


def levels(image):
    return np.asarray(read_image(image)).astype(int)


@pytest.mark.parametrize(
    ("name", "like", "mean_error"),
    [
        ("exif-6.jpg", "clean.png", 2),  # these three are lossy
        ("cmyk.jpg", "clean.png", 2),
        ("webp-named.JPG", "clean.png", 2),
        ("transparent.png", "clean.png", 0),
        ("grey-16.png", "grey-8.png", 0),
    ],
)
def test_reads_as_the_clean_file(shared, name, like, mean_error):
    path, expected = shared / "images" / name, levels(shared / "images" / like)
    assert np.abs(levels(path) - expected).mean() <= mean_error
    with Image.open(path) as opened:
        assert np.array_equal(levels(opened), levels(path))


@pytest.mark.parametrize(
    "name",
    ["thin-257x27.png", "thin-31x639.png", "one-pixel.png", "black.png", "checkerboard.png"],
)
def test_odd_images_give_the_usual_result(shared, exported, family, name):
    engine = load(exported(family), "cpu")
    result = engine.encode(shared / "images" / name)
    assert np.isfinite(result.embeddings).all()
    assert len(result.embeddings) == len(result.keep) * engine.manifest.shapes.output_tokens
    assert set(result.keep.sum(axis=1)) <= {"llava": {26, 27}, "smolvlm": {41}}[family]


def test_the_truncated_sample_is_refused(shared):
    with pytest.raises(ImageError, match=r"truncated\.jpg.*truncated"):
        read_image(shared / "images/truncated.jpg")


@pytest.mark.parametrize("suffix", ["png", "tiff", "webp"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(2, "FLIP_LEFT_RIGHT"), (3, "ROTATE_180"), (6, "ROTATE_90"), (8, "ROTATE_270")],
)
def test_orientation_is_applied_once(tmp_path, suffix, orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = tmp_path / f"turned.{suffix}"
    picture().transpose(Image.Transpose[stored]).save(path, exif=exif, lossless=True)
    assert np.array_equal(levels(path), picture())
    assert np.array_equal(levels(read_image(path)), picture())


@pytest.mark.parametrize(("mode", "suffix"), [("RGBA", "png"), ("LA", "png"), ("P", "gif")])
def test_transparency_is_white(tmp_path, mode, suffix):
    image = Image.new("RGBA", (2, 1))
    image.putpixel((1, 0), (0, 0, 0, 255))
    (image if mode == "P" else image.convert(mode)).save(tmp_path / f"clear.{suffix}")
    assert levels(tmp_path / f"clear.{suffix}").tolist() == [[[255] * 3, [0] * 3]]


@pytest.mark.parametrize("suffix", ["png", "tiff", "pgm"])
def test_sixteen_bits_are_scaled(tmp_path, suffix):
    Image.fromarray(np.array([[0, 257, 32896, 65535]], np.uint16)).save(tmp_path / f"deep.{suffix}")
    assert levels(tmp_path / f"deep.{suffix}")[0, :, 0].tolist() == [0, 1, 128, 255]


def test_bad_files_are_named(tmp_path):
    picture().save(tmp_path / "cut.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:2000])
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "text.jpg").write_text("not a photo")
    (tmp_path / "folder.jpg").mkdir()
    (tmp_path / "huge.ppm").write_bytes(b"P6 50000 50000 255 ")
    Image.new("F", (2, 2), 0.5).save(tmp_path / "float.tiff")
    picture().save(tmp_path / "script.eps")
    causes = {
        "cut.jpg": "truncated",
        "empty.jpg": "it is empty",
        "text.jpg": "none of JPEG",
        "folder.jpg": "directory",
        "absent.jpg": "No such file",
        "huge.ppm": "above the limit of 268 megapixels",
        "float.tiff": "no fixed range",
        "script.eps": "none of JPEG",
    }
    for name, cause in causes.items():
        with pytest.raises(ImageError, match=f"{name}: .*{cause}"):
            read_image(tmp_path / name)


@pytest.mark.parametrize(
    "image",
    [np.zeros((8, 8, 3)), np.zeros((3, 8, 8), np.uint8), np.zeros((0, 8, 3), np.uint8), b"x", None],
)
def test_other_objects_are_refused(image):
    with pytest.raises(ImageError, match="uint8"):
        read_image(image)


def test_arrays_of_any_layout():
    array = np.asarray(picture())
    assert np.array_equal(levels(array[::-1, :, ::-1]), array[::-1, :, ::-1])
    assert np.array_equal(levels(array[..., :1]), array[..., [0, 0, 0]])
