"""`focus-export calibrate`, from images and from records."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFilter

from focus_calibration import degradation, heat_map
from focus_calibration.coco import annotated_photos
from focus_calibration.records import Recorder
from focus_export.cli import main
from focus_runtime import FocusError, ImageError, cli, load
from focus_runtime.bundle import read_bundle
from focus_runtime.preprocessing import Cover, Preprocessing
from tests.support.pictures import picture

STEPS = Preprocessing((Cover(64, 64),), Image.Resampling.BICUBIC)


def annotations(count=3):
    """Each image has two dogs, a cat, a crowd, and a bird that the centre crop cuts off."""
    boxes = [
        (1, [60, 10, 30, 30]),
        (1, [100, 60, 30, 30]),
        (2, [70, 50, 20, 20]),
        (3, [0, 0, 9, 9]),
    ]
    return {
        "images": [
            {"id": n, "file_name": f"{n}.png", "width": 200, "height": 100} for n in range(count)
        ],
        "annotations": [
            *({"image_id": n, "category_id": c, "bbox": b} for n in range(count) for c, b in boxes),
            {"image_id": 0, "category_id": 4, "bbox": [50, 0, 99, 99], "iscrowd": 1},
        ],
        "categories": [
            {"id": n, "name": name} for n, name in enumerate(["dog", "cat", "bird", "person"], 1)
        ],
    }


@pytest.fixture
def calibrate(command, exported):
    """On three drawn images, at a size that keeps it quick."""
    Path("photos").mkdir()
    for number in range(3):
        picture(200, 100, number).save(f"photos/{number}.png")
    Path("boxes.json").write_text(json.dumps(annotations()))
    folder = exported("mmada", max_pixels=128 * 128)
    return lambda *options: command(main, "calibrate", folder, "--images=photos", *options)


@pytest.mark.parametrize("family", ["mmada", "lumina"])
def test_from_coco_to_a_calibrated_answer(command, exported, shared, family):
    coco, folder = shared / "coco", exported(family)
    boxes = coco / "annotations/instances_train2017.json"
    options = ["--images", coco / "train2017", "--annotations", boxes, "--max-images", 3]
    status, out, err = command(main, "calibrate", folder, *options, "--out", "uvc.bundle", "--json")
    report = json.loads(out)
    assert status == 0 and "Recording activations" in err and report["data"]["images"] == 3
    assert report["scales"]["global"]["pairs"] == report["scales"]["instance"]["pairs"] > 3
    assert {path.name for path in Path().iterdir()} == {
        "a.png",
        "b.png",
        "uvc.bundle",
        report["map"],
    }
    options = ["a.png", "--prompt", "Is there a dog?", "--length", 2, "--json"]
    status, out, _ = command(cli.main, "generate", folder, *options, "--bundle", "uvc.bundle")
    assert status == 0 and json.loads(out)["calibrated"] and len(json.loads(out)["ids"]) == 2


def test_records_are_those_of_the_stated_prompt_and_degradations(calibrate, exported):
    engine = load(exported("mmada", max_pixels=128 * 128))
    paths = [Path("photos/0.png")]
    photos = annotated_photos(Path("boxes.json"), Path("photos"), paths)
    (records,), _ = Recorder(engine, ("global", "instance"), "blur", 0, Path("r")).collect(photos)
    image = Image.open(paths[0])
    clean, blurred = map(engine.prepare, (image, image.filter(ImageFilter.GaussianBlur(5))))
    cat = clean.copy()
    cat[64:90, 26:51] = blurred[64:90, 26:51]  # 1.28 times its box, less the 64 px cut off the left
    assert len(records["clean"]) == 2  # the cat and the dogs
    for name, pixels in (("clean", clean), ("global", blurred), ("instance", cat)):
        ids = engine.prompter.sequence(
            engine.codes(pixels), "What is the object in the image?", 2, "cat"
        )
        assert np.array_equal(records[name][0], engine.activations(ids)[0])


def test_it_resumes_and_a_seed_gives_the_same_bytes(calibrate, monkeypatch):
    options = ["--annotations=boxes.json", "--degradation=noise"]
    assert calibrate(*options, "--out=whole.bundle")[0] == 0
    measure, measured = Recorder._measure, []

    def interrupted(self, photo, digest):
        measured.append(photo.path)
        if len(measured) == 3:
            raise KeyboardInterrupt
        return measure(self, photo, digest)

    monkeypatch.setattr(Recorder, "_measure", interrupted)
    assert calibrate(*options, "--out=resumed.bundle")[0] == 130
    assert not Path("resumed.bundle").exists()
    min(Path(".resumed.bundle.records").iterdir()).write_bytes(b"PK\x03\x04cut short")
    status, _, err = calibrate(*options, "--out=resumed.bundle")
    assert status == 0 and len(measured) == 5 and "records of 1 images" in err
    assert Path("resumed.bundle").read_bytes() == Path("whole.bundle").read_bytes()
    assert not Path(".resumed.bundle.records").exists()
    calibrate(*options, "--out=other.bundle", "--seed=1")
    assert read_bundle("other.bundle").uvc != read_bundle("whole.bundle").uvc


def test_kept_records_serve_another_fit_but_not_a_changed_image(calibrate):
    assert "Resumed" not in calibrate("--out=a.bundle", "--records=kept")[2]
    picture(200, 100, 9).save("photos/0.png")
    err = calibrate("--out=a.bundle", "--records=kept", "--heads=2", "--strength=5")[2]
    (scale,) = (uvc := read_bundle("a.bundle").uvc).scales
    assert "records of 2 images" in err
    assert (scale.name, scale.pairs, len(scale.heads), uvc.strength) == ("global", 3, 2, 5)


def test_an_image_that_cannot_be_used_is_left_out_of_every_scale(calibrate):
    Path("boxes.json").write_text(json.dumps(annotations(6)))
    Path("photos/3.png").write_text("not an image")
    picture(100, 200).save("photos/4.png")
    status, out, err = calibrate("--annotations=boxes.json", "--out=a.bundle", "--json")
    report = json.loads(out)
    assert status == 0 and "3.png" in err and "4.png: its boxes are for 200 x 100" in err
    assert (report["data"]["images"], report["data"]["left out"]) == (3, 2)
    assert [scale["pairs"] for scale in report["scales"].values()] == [6, 6]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--out=a.bundle", "--scale=instance"], "needs boxes"),
        (["--out=a.bundle", "--heads=5"], "1 to 4"),
        (["--out=a.bundle", "--strength=nan"], "finite"),
        (["--out=a.bundle", "--global=g.npy"], "--global does not go with --images"),
        (["--out=a.bundle", "--annotations=a.png"], "a.png, line 1: this is not UTF-8"),
        (["--out=a.bundle", "--annotations=absent.json"], "absent.json"),
        (["--out=a.bundle", "--max-images=1"], "needs 2"),
        (["--out=boxes.json"], "not a sound bundle"),
        (["--out=photos"], "not a sound bundle"),
    ],
)
def test_a_mistake_gets_one_message(calibrate, options, message):
    status, out, err = calibrate(*options)
    assert (status, out) == (1, "") and message in err and err.count("\n") == 1
    assert not Path("a.bundle").exists() and json.loads(Path("boxes.json").read_text())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: a["categories"].pop(), "no category 4"),
        (lambda a: a["images"][1].update(id=0), "two images one id"),
        (lambda a: a["images"][1].update(file_name="other/0.png"), "under one file name"),
        (lambda a: a["annotations"][0].pop("bbox"), "bbox"),
        (lambda a: a["annotations"].clear(), "No image"),
    ],
)
def test_ambiguous_annotations_are_refused(tmp_path, change, message):
    change(content := annotations())
    (tmp_path / "a.json").write_text(json.dumps(content))
    with pytest.raises(FocusError, match=message):
        annotated_photos(tmp_path / "a.json", tmp_path, [tmp_path / "0.png"])


def test_annotations_as_other_tools_save_them_find_their_images(tmp_path):
    content = annotations()
    content["images"][0] |= {"file_name": "train\\0.png", "id": 0.0, "width": "200"}
    content["annotations"][0]["iscrowd"] = "0"
    (tmp_path / "a.json").write_text(json.dumps(content, indent=1), "utf-8-sig", newline="\r\n")
    paths = [tmp_path / "train/0.png", tmp_path / "val/0.png"]
    (photo,) = annotated_photos(tmp_path / "a.json", tmp_path, paths)
    assert photo.path == paths[0] and list(photo.objects) == ["bird", "cat", "dog"]
    assert photo.size == (200, 100) and len(photo.objects["dog"]) == 2


def test_boxes_follow_an_image_that_was_resized_but_not_one_that_was_turned():
    boxes = [(60, 10, 40, 40), (140, 90, 1e9, 1e9)]
    small, large = (
        degradation.inside(picture(n, n // 2), boxes, (200, 100), STEPS) for n in (200, 800)
    )
    assert small[8:30, 8:30].all() and small[60:, 60:].all() and np.mean(small != large) < 0.01
    assert small.mean() == pytest.approx(0.17, abs=0.01)
    with pytest.raises(ImageError, match="upright it is 100 x 200"):
        degradation.inside(picture(100, 200), boxes, (200, 100), STEPS)


def test_a_large_photo_is_blurred_as_much_as_a_small_one():
    small = picture(640, 480)
    steps = Preprocessing((Cover(480, 480),), Image.Resampling.BICUBIC)
    blurred = [
        degradation.degraded(x, steps, "blur", None) for x in (small, small.resize((2560, 1920)))
    ]
    change = np.abs(blurred[0] - np.asarray(steps.apply(small), int)).mean()
    assert np.abs(blurred[0].astype(int) - blurred[1]).mean() < change / 5


@pytest.fixture
def from_records(command, exported):
    clean, degraded = np.random.default_rng(0).normal(size=(2, 60, 3, 32))
    np.save("clean.npy", clean)

    def run(records=degraded):
        np.save("global.npy", records)
        options = ["--clean=clean.npy", "--global=global.npy", "--out=a.bundle", "--heads=1"]
        return command(main, "calibrate", exported("llada"), *options)

    return run, degraded


def test_it_says_when_no_head_separates_and_maps_one_that_does(from_records, exported, caplog):
    run, degraded = from_records
    status, out, err = run()
    assert status == 0 and "No head separates clean from degraded" in err and "luck" in out
    caplog.clear()
    load(exported("llada"), bundle="a.bundle")
    assert "No head separates" in caplog.text
    degraded[:, 2, :16] += 3
    assert "No head" not in run(degraded.astype(np.float16).reshape(60, 3, 2, 16))[2]
    drawn, margin, side = Image.open("a.bundle.auc.png"), heat_map.MARGIN, heat_map.SIDE
    assert drawn.getpixel((margin + side // 4, margin + 5 * side // 6)) == heat_map.BLUE
    assert drawn.getpixel((margin, margin + 5 * side // 6)) == heat_map.CHOSEN
    assert min(drawn.getpixel((margin + side // 4, margin + side // 6))) > 128


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x[1:], "are not pairs"),
        (lambda x: x[:, :2], "[samples, 3, 32]"),
        (lambda x: x * np.inf, "not finite"),
        (lambda x: x.astype(object), "not a whole .npy"),
    ],
)
def test_records_that_do_not_fit_are_refused(from_records, change, message):
    run, degraded = from_records
    status, _, err = run(change(degraded))
    assert status == 1 and message in err and not Path("a.bundle").exists()
