"""Engine folders: moved, damaged, wrong, and replaced."""

import json
import os
import shutil
from contextlib import suppress

import numpy as np
import pytest
from msgspec.structs import replace

from focus_export.output_folder import publishing
from focus_runtime import FocusError, MismatchError, load
from focus_runtime.backends.encoder import EncoderBackend
from focus_runtime.folder import open_folder, record, write_manifest
from focus_runtime.manifest import read_manifest
from tests.support.pictures import picture


def edit_manifest(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


def test_a_moved_folder_works_and_is_never_written_to(copied, tmp_path):
    folder = copied("llava")
    expected = load(folder, "cpu").encode(picture()).embeddings
    moved = folder.rename(tmp_path / "ein anderer Ordner é")
    times = {file: file.stat().st_mtime_ns for file in [moved, *moved.iterdir()]}
    assert np.array_equal(load(str(moved), "cpu").encode(picture()).embeddings, expected)
    assert times == {file: file.stat().st_mtime_ns for file in [moved, *moved.iterdir()]}


def test_a_missing_weights_file_is_named(copied):
    folder = copied("llava")
    (folder / "stage2.onnx.data").unlink()
    with pytest.raises(FocusError, match=r"stage2\.onnx\.data is missing"):
        load(folder)


def test_a_changed_byte_is_found_after_an_earlier_load(copied):
    folder = copied("llava")
    load(folder, "cpu")
    weights = folder / "stage1.onnx.data"
    stat, data = weights.stat(), bytearray(weights.read_bytes())
    data[999] ^= 1
    weights.write_bytes(data)
    os.utime(weights, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    with pytest.raises(FocusError, match=r"stage1\.onnx\.data does not match its checksum"):
        load(folder, "cpu")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(format_version=4, shapes=None), "version 4.*Upgrade"),
        (lambda m: m.pop("shapes"), "damaged.*shapes"),
        (lambda m: m["recipe"].update(ratio=60), "damaged.*ratio"),
        (lambda m: m["files"].update({"../secret": m["files"]["probe.npz"]}), "damaged"),
        (lambda m: m["files"].update({"/etc/hosts": m["files"]["probe.npz"]}), "damaged"),
        (lambda m: m["files"].update({"..\\secret": m["files"]["probe.npz"]}), "damaged"),
        (lambda m: m["recipe"].update(ratio=0.5), "does not match its checksum"),
        (lambda m: m["layout"].update(merge=2), "layout does not fit"),
        (lambda m: m["files"].pop("stage1.onnx"), "no checksum for stage1.onnx"),
    ],
)
def test_bad_manifests(copied, change, message):
    edit_manifest(folder := copied("llava"), change)
    with pytest.raises(FocusError, match=message):
        load(folder)


@pytest.mark.parametrize("name", ["llava", "llada"])
def test_every_file_that_is_cut_short_or_changed_by_a_byte_is_refused_or_harmless(copied, name):
    expected = open_folder(folder := copied(name)).manifest
    for path in folder.iterdir():
        whole, harmless = path.read_bytes(), 0
        places = (
            range(len(whole))
            if path.name == "manifest.json"
            else (0, len(whole) // 2, len(whole) - 1)
        )
        for place in places:
            for damaged in (
                whole[:place],
                whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :],
            ):
                path.write_bytes(damaged)
                with suppress(FocusError):
                    assert open_folder(folder).manifest == expected
                    harmless += 1
        assert harmless <= 7 * (
            path.name == "manifest.json"
        )  # its last line end, or the key sha256
        path.write_bytes(whole)


def test_a_folder_from_before_layouts_and_the_manifests_checksum(copied):
    expected = load(folder := copied("llava"), "cpu").encode(picture())
    edit_manifest(folder, lambda manifest: (manifest.pop("layout"), manifest.pop("sha256")))
    assert np.array_equal(load(folder, "cpu").encode(picture()).embeddings, expected.embeddings)


def test_a_manifest_saved_on_windows(copied):
    path = copied("llava") / "manifest.json"
    expected = read_manifest(path.parent)
    path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert read_manifest(path.parent) == expected


def test_a_folder_that_is_no_engine(tmp_path):
    with pytest.raises(FocusError, match="not an engine folder"):
        load(tmp_path)


@pytest.mark.parametrize("name", ["stage1.onnx.data", "stage2.onnx.data"])
@pytest.mark.parametrize("factor", [1.05, np.nan])
def test_the_probe_fails_on_wrong_values(copied, name, factor):
    folder = copied("llava")
    (np.fromfile(folder / name, np.float32) * np.float32(factor)).tofile(folder / name)
    manifest = read_manifest(folder)
    write_manifest(folder, replace(manifest, files=manifest.files | {name: record(folder / name)}))
    for _ in range(2):  # a failure is not remembered as a pass
        with pytest.raises(MismatchError, match="probe failed"):
            load(folder, "cpu")


def test_the_probe_runs_once_for_a_backend(exported, empty_cache, monkeypatch):
    folder, runs, run = exported("llava"), [], EncoderBackend.run
    shutil.rmtree(empty_cache, ignore_errors=True)
    monkeypatch.setattr(EncoderBackend, "run", lambda *a, **k: runs.append(1) or run(*a, **k))
    load(folder, "onnxruntime")
    assert len(runs) == 1
    load(folder, "onnxruntime")
    assert len(runs) == 1


def test_the_cache_need_not_be_writable(exported, empty_cache):
    folder = exported("llava")
    shutil.rmtree(empty_cache, ignore_errors=True)
    empty_cache.touch()
    assert load(folder, "cpu").encode(picture()).keep.any()


def test_publishing_spares_a_folder_whose_manifest_it_cannot_read(tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    with pytest.raises(FocusError, match="Remove the folder"), publishing(tmp_path):
        pass
    assert (tmp_path / "manifest.json").read_text() == "{}"


def test_publishing_replaces_only_when_complete(copied):
    folder = copied("llava")
    with pytest.raises(KeyboardInterrupt), publishing(folder) as partial:
        (partial / "half").touch()
        raise KeyboardInterrupt
    load(folder, "cpu")
    with publishing(folder) as partial:
        (partial / "new").touch()
    assert [path.name for path in folder.parent.rglob("*")] == ["engine", "new"]


@pytest.mark.parametrize("when", ["before", "during"])
def test_publishing_spares_a_folder_with_anything_else(copied, when):
    folder = copied("llava")
    if when == "before":
        (folder / "notes.txt").touch()
    with pytest.raises(FocusError, match=r"notes\.txt"), publishing(folder):
        (folder / "notes.txt").touch()
    assert (folder / "notes.txt").exists() and (folder / "stage1.onnx").exists()
