"""Damaged folders and bundles give errors, under the sanitizers."""

import hashlib
import json

import numpy as np
import pytest

from focus_runtime.bundle import write_bundle
from focus_runtime.manifest import read_manifest
from tests.support.cpp_host import BAD_FILE, FAILURE, MISMATCH, UNAVAILABLE, HostError
from tests.support.decoders import masked, random_bundle
from tests.support.pictures import picture


def edit(folder, change):
    manifest = json.loads((path := folder / "manifest.json").read_text())
    manifest.pop("sha256", None)
    change(manifest)
    path.write_text(json.dumps(manifest))


def vouch_for(folder, name):
    content = (folder / name).read_bytes()
    file = {"size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    edit(folder, lambda manifest: manifest["files"].update({name: file}))


def variations(value):
    """Copies of a JSON value with one part of it missing or wrong."""
    yield from (None, 0.5, -1, 2**64 - 1)
    if isinstance(value, dict):
        for key, member in value.items():
            yield from (value | {key: other} for other in variations(member))
    elif isinstance(value, list) and value:
        yield from ([other, *value[1:]] for other in variations(value[0]))
        yield value[1:]


def opens(host, *arguments, **options):
    """Whether the readers accept it. The backend is one that fails before any graph loads."""
    with pytest.raises(HostError) as caught:
        host.load(*arguments, backend="openvino", **options)
    assert caught.value.kind in (BAD_FILE, UNAVAILABLE), caught.value
    return caught.value.kind == UNAVAILABLE


def test_each_file_is_checked_again_once_it_changes(copied, host, refused):
    host.load(folder := copied("llava"))
    for name in read_manifest(folder).files:
        whole = (folder / name).read_bytes()
        for damaged in (whole[:-1], whole[:-1] + bytes([whole[-1] ^ 1])):
            (folder / name).write_bytes(damaged)
            with refused(BAD_FILE, f"{name}.* does not match its checksum"):
                host.load(folder)
        (folder / name).unlink()
        with refused(BAD_FILE, f"{name}.* is missing"):
            host.load(folder)
        (folder / name).write_bytes(whole)
    host.load(folder)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"format_version": 4, "pipeline": "unheard of"}, "format version 4.*Upgrade"),
        ({"files": {"../secret": {"size": 1, "sha256": ""}}}, "plain file names"),
        ({"files": {"/etc/passwd": {"size": 1, "sha256": ""}}}, "plain file names"),
        ({"files": {}}, "no checksum for stage1.onnx"),
        (
            {"builds": [{"library": "tensorrt", "version": "1", "stages": []}]},
            "one engine for each",
        ),
        ({"precision": "fp4"}, r"one of auto, fp32, fp16, bf16 at \$.precision"),
    ],
)
def test_a_manifests_fault_is_named(copied, host, refused, change, words):
    edit(folder := copied("llava"), lambda manifest: manifest.update(change))
    with refused(BAD_FILE, words):
        host.load(folder)


def test_a_manifest_with_a_changed_or_missing_byte_is_refused(copied, host):
    whole = (path := (folder := copied("llava")) / "manifest.json").read_bytes().rstrip()
    key = whole.rindex(b"sha256")  # under another name it guards nothing, and nothing has changed
    for place in (n for n in range(0, len(whole), 7) if not key <= n < key + 6):
        for damaged in (
            whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :],
            whole[:place],
        ):
            path.write_bytes(damaged)
            assert not opens(host, folder)


def test_what_is_no_manifest(host, refused, tmp_path):
    with refused(BAD_FILE, "is not an engine folder"):
        host.load(tmp_path)
    for content in (
        b"",
        b"\xff\xfe{\x00",
        b"[" * 500_000,
        b'{"format_version": 1e999}',
        b'"\\',
        b" " * (2 << 20),
    ):
        (tmp_path / "manifest.json").write_bytes(content)
        with refused(BAD_FILE, "is damaged|above the limit"):
            host.load(tmp_path)


@pytest.mark.parametrize("name", ["qwen2.5-vl", "lumina"])
def test_no_part_of_a_manifest_can_crash_its_reader(copied, host, name):
    path = (folder := copied(name)) / "manifest.json"
    assert opens(host, folder)
    manifest, verdicts = json.loads(path.read_text()), []
    del manifest["sha256"]
    for damaged in variations(manifest):
        path.write_text(json.dumps(damaged))
        verdicts.append(opens(host, folder))
    assert np.mean(verdicts) < 0.2  # the rest are in keys that only Python reads


@pytest.mark.parametrize("name", ["llava", "llada"])
def test_shapes_that_are_not_the_graphs_fail_at_load(copied, start, name, backend):
    host = start("address" if backend == "onnxruntime" else "installed")
    folder = copied(name)
    shapes = json.loads((folder / "manifest.json").read_text())["shapes"]
    keys = ["width", "output_width", "has_cls"] if name == "llava" else ["heads", "group_size"]
    for key in keys:
        for wrong in [False] if key == "has_cls" else [shapes[key] // 2, shapes[key] * 2]:
            edit(folder, lambda manifest: manifest.update(shapes=shapes | {key: wrong}))  # noqa: B023
            with pytest.raises(HostError, match="The probe failed"):
                host.load(folder, backend)


def test_steps_that_give_no_whole_tiles(copied, host, refused):
    steps = {"steps": [{"op": "stretch", "side": 3}], "resample": 3}
    edit(folder := copied("llava"), lambda manifest: manifest.update(preprocessing=steps))
    host.load(folder)
    with refused(BAD_FILE, "manifest is damaged"):
        host.encode(picture())


@pytest.mark.parametrize(("name", "graph"), [("llava", "stage2"), ("llada", "decoder")])
def test_wrong_weights_under_a_right_checksum_fail_the_probe(copied, host, refused, name, graph):
    weights = (folder := copied(name)) / f"{graph}.onnx.data"
    np.roll(np.fromfile(weights, np.uint32), 1).tofile(weights)
    vouch_for(folder, weights.name)
    with refused(MISMATCH, "The probe failed on ONNX Runtime"):
        host.load(folder)
    weights.write_bytes(b"")
    vouch_for(folder, weights.name)
    with refused(FAILURE, "."):
        host.load(folder)


@pytest.mark.parametrize(
    ("name", "array", "words"),
    [
        ("llava", "slots", "kept tokens agree"),
        ("llada", "next_ids", "sampler"),
        ("llada", "activations", "activations"),
        ("mmada", "codes", "codes"),
        ("mmada", "latents", "latents"),
    ],
)
def test_each_part_of_the_probe_is_judged(copied, host, refused, name, array, words):
    probe = dict(np.load(path := (folder := copied(name)) / "probe.npz"))
    np.savez(path, **probe | {array: (probe[array] / 2).astype(probe[array].dtype)})
    vouch_for(folder, path.name)
    with refused(MISMATCH, words):
        host.load(folder)


def test_a_damaged_probe_under_a_right_checksum(copied, host, refused):
    whole = (path := (folder := copied("llava")) / "probe.npz").read_bytes()
    probe = dict(np.load(path))
    for change in (
        {"pixels": probe["pixels"][:, 1:]},
        {"slots": probe["slots"].astype(float)},
        None,
    ):
        np.savez(path, **probe | change) if change else path.write_bytes(whole[:-30])
        vouch_for(folder, path.name)
        with refused(BAD_FILE, r"probe\.npz"):
            host.load(folder)


def test_a_cache_that_cannot_be_written_costs_only_time(exported, start, monkeypatch, tmp_path):
    (tmp_path / "a file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a file"))
    assert start("address").load(exported("llava")).backend


@pytest.fixture
def saved(exported, tmp_path):
    write_bundle(tmp_path / "uvc.bundle", random_bundle(read_manifest(exported("llada"))))
    return tmp_path / "uvc.bundle"


def test_a_bundle_with_a_changed_or_missing_byte_is_refused(exported, host, saved):
    folder, whole = exported("llada"), saved.read_bytes().rstrip()
    assert opens(host, folder, bundle=saved)
    for place in [*range(120), *range(120, len(whole), 23)]:
        for damaged in (
            whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :],
            whole[:place],
        ):
            saved.write_bytes(damaged)
            assert not opens(host, folder, bundle=saved)


def test_no_part_of_a_bundle_can_crash_its_reader(exported, host, saved):
    verdicts = []
    for damaged in variations(json.loads(saved.read_text())["bundle"]):
        body = json.dumps(damaged, separators=(",", ":")).encode()
        head = {"format_version": 2, "sha256": hashlib.sha256(body).hexdigest()}
        saved.write_text(json.dumps(head | {"bundle": damaged}))
        verdicts.append(opens(host, exported("llada"), bundle=saved))
    assert 0 < np.mean(verdicts) < 0.4


def test_an_editors_line_ends_mark_and_spacing_are_harmless(copied, host, saved):
    host.load(folder := copied("llada"), bundle=saved)
    expected = host.unmask(masked(5, 8))
    for path in (saved, folder / "manifest.json"):
        spaced = path.read_bytes().replace(b"\n", b"\r\n").replace(b',"', b' ,\r\n\t"')
        path.write_bytes(b"\xef\xbb\xbf" + spaced)
    host.load(folder, bundle=saved)
    assert np.array_equal(host.unmask(masked(5, 8)), expected)
