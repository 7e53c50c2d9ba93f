"""Bundles: damaged, saved by other tools, on the wrong model, and for encoders."""

import json

import numpy as np
import pytest
from msgspec.structs import replace

from focus_export.export import export
from focus_runtime import FocusError, load
from focus_runtime.bundle import read_bundle, write_bundle
from focus_runtime.cli import main
from focus_runtime.manifest import read_manifest
from tests.support.decoders import random_bundle
from tests.support.pictures import picture


@pytest.fixture
def saved(exported, tmp_path):
    bundle = random_bundle(read_manifest(exported("llada")))
    write_bundle(tmp_path / "uvc.bundle", bundle)
    return tmp_path / "uvc.bundle", bundle


def test_a_changed_or_missing_byte_is_refused_or_harmless(saved):
    path, bundle = saved
    whole = path.read_bytes()
    for place in [*range(150), *range(150, len(whole), 7)]:
        changed = whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]
        for damaged in (changed, whole[:place]):
            path.write_bytes(damaged)
            try:
                assert read_bundle(path) == bundle
            except FocusError as error:
                assert path.name in str(error)


def test_an_editors_line_ends_mark_and_spacing_are_harmless(saved):
    path, bundle = saved
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b',"', b',\r\n  "'))
    assert read_bundle(path) == bundle


def test_a_newer_format_asks_for_an_upgrade(saved):
    saved[0].write_text('{"format_version": 3, "unheard of": []}')
    with pytest.raises(FocusError, match=r"version 3.*Upgrade"):
        read_bundle(saved[0])


def test_it_is_refused_on_a_model_that_it_does_not_fit(saved, exported):
    path, bundle = saved
    for family in ("mmada", "llava"):
        with pytest.raises(FocusError, match="made for other weights"):
            load(exported(family), bundle=path)
    with pytest.raises(FocusError, match="no shifts"):
        load(exported("llada"), bundle=replace(bundle, uvc=None))
    with pytest.raises(FocusError, match="no bundle file"):
        load(exported("llada"), bundle=path.with_name("absent"))


def test_inspect_shows_both_kinds(command, saved, exported):
    status, out, _ = command(main, "inspect", saved[0])
    assert status == 0 and "6 heads from 100 pairs" in out
    shown = json.loads(command(main, "inspect", saved[0], "--json")[1])
    assert shown["uvc"]["scales"][0]["heads"][0]["sigma"] == 2
    assert "focus layers   3-4" in command(main, "inspect", exported("llava") / "default.bundle")[1]
    assert "3 layers of 2 heads" in command(main, "inspect", exported("llada"))[1]
    assert "not a bundle" in command(main, "inspect", "a.png")[2]


def test_an_encoders_bundle_sets_the_ratio_and_its_layers_need_an_export(
    exported, models, tmp_path, no_gpu
):
    folder = exported("llava")
    bundle = read_bundle(folder / "default.bundle")
    assert bundle.recipe == read_manifest(folder).recipe
    lighter = replace(bundle, recipe=replace(bundle.recipe, ratio=0.2))
    expected = load(folder).encode(picture(), ratio=0.2).keep
    assert np.array_equal(load(folder, bundle=lighter).encode(picture()).keep, expected)

    later = replace(lighter, recipe=replace(lighter.recipe, focus_layers=(4, 4)))
    write_bundle(path := tmp_path / "later.bundle", later)
    with pytest.raises(FocusError, match="Export again with --bundle"):
        load(folder, bundle=path)
    manifest = export(
        "llava", tmp_path / "engine", model=str(models["llava"]), bundle=path
    ).manifest
    assert manifest.recipe == later.recipe
    with pytest.raises(FocusError, match="made for other weights"):
        export("smolvlm", tmp_path / "other", model=str(models["smolvlm"]), bundle=path)
