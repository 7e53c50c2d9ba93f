"""An encoder's prompt in C++ against the Python runtime's, under the sanitizers."""

import json
import sys

import numpy as np
import pytest

from focus_runtime import Text, load
from focus_runtime.decoding.prompt import MAX_CHARACTERS
from focus_runtime.preprocessing import Tiles
from tests.cpp.test_damage import edit, opens, variations
from tests.cpp.test_encode import FAMILIES
from tests.support.cpp_host import BAD_ARGUMENT, BAD_FILE, EMBEDDINGS, MARKUP, TEXT
from tests.support.pictures import picture

SIZES = [(1, 1), (220, 120), (60, 400), (333, 333)]
SMALL = picture(9, 9)
QUESTIONS = ["", " Is it a dog?\n", "<image> {row} </s> \0 é 犬 🐕"]
SPACES = "".join(filter(str.isspace, map(chr, range(0x10000))))


def assert_same_pieces(host, engine, size, questions=QUESTIONS):
    result = engine.encode(image := picture(*size), ratio=0)
    for question in questions:
        pieces = host.pieces(image, question.encode()), engine.pieces(result, question)
        for ours, theirs in zip(*pieces, strict=True):
            if isinstance(theirs, Text):
                assert (ours.kind, ours.text) == (MARKUP if theirs.markup else TEXT, theirs.text)
            else:
                assert (ours.kind, ours.rows) == (EMBEDDINGS, theirs.rows)
                assert ours.extent == theirs.extent
                assert np.array_equal(ours.positions, theirs.positions(0))


def with_layout(folder, **changes):
    edit(folder, lambda manifest: manifest["layout"].update(changes))
    return folder


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_equals_python(exported, host, name):
    engine = load(exported(name), "onnxruntime")
    assert bool(host.load(exported(name)).add_start) == engine.layout.add_start
    for size in SIZES:
        assert_same_pieces(host, engine, size)


def test_a_single_tile_with_no_opening_or_start_token(copied, host):
    folder = with_layout(copied("smolvlm"), opening="", add_start=False)
    steps = {"steps": [{"op": "stretch", "side": 64}], "resample": 1}
    edit(folder, lambda manifest: manifest.update(preprocessing=steps))
    assert not host.load(folder).add_start
    assert_same_pieces(host, load(folder, "onnxruntime"), (220, 120))


def test_a_question_is_trimmed_as_in_python(copied, host):
    folder = with_layout(copied("llava"), question={"before": "", "after": "", "trim": True})
    host.load(folder)
    neighbours = {chr(ord(space) + step) for space in SPACES for step in (-1, 1)}
    questions = [SPACES, *(f"{SPACES}{x} a {x}{SPACES}" for x in sorted(neighbours))]
    assert_same_pieces(host, load(folder, "onnxruntime"), (9, 9), questions)


def test_a_question_is_utf8_and_of_bounded_length(exported, host, refused):
    host.load(exported("llava"))
    edges = "".join(map(chr, (0x7F, 0x80, 0x7FF, 0x800, 0xD7FF, 0xE000, 0x10000, sys.maxunicode)))
    assert edges in host.pieces(SMALL, edges.encode())[-1].text
    for wrong in ("80", "bfbf", "c1bf", "e09fbf", "eda080", "f4908080", "f9808080", "e282", "c341"):
        with refused(BAD_ARGUMENT, "not UTF-8 at byte 2"):
            host.pieces(SMALL, b"a " + bytes.fromhex(wrong))
    assert len(host.pieces(SMALL, "é".encode() * MAX_CHARACTERS)[-1].text) >= MAX_CHARACTERS
    with refused(BAD_ARGUMENT, f"up to {MAX_CHARACTERS} characters"):
        host.pieces(SMALL, b"a" * (MAX_CHARACTERS + 1))


def test_a_batch_of_images_has_no_prompt(exported, host, refused):
    host.load(exported("llava"))
    pixels, _ = host.prepare(SMALL)
    assert host.pieces(Tiles(pixels, (1, 1)), b"Why?")
    with refused(BAD_ARGUMENT, "of 2 tiles, which is not .* one image"):
        host.pieces(Tiles(np.tile(pixels, 2), (1, 1)), b"Why?")


def test_a_folder_with_no_layout_still_encodes(copied, host, refused):
    edit(folder := copied("llava"), lambda manifest: manifest.pop("layout"))
    host.load(folder)
    with refused(BAD_ARGUMENT, "no prompt layout. Export it again"):
        host.pieces(SMALL, b"Why?")
    assert host.encode(picture()).embeddings.size


def test_each_damaged_mark_is_refused(copied, host):
    folder = copied("smolvlm")
    marks = json.loads((folder / "manifest.json").read_text())["layout"]["tiles"]
    for damaged in variations(marks):
        assert opens(host, with_layout(folder, tiles=damaged)) == (damaged is None)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("llava", {"merge": 8}),
        ("qwen2.5-vl", {"merge": 1}),
        ("qwen2.5-vl", {"tiles": dict.fromkeys(("tile", "row_end", "overview", "alone"), "")}),
    ],
)
def test_a_layout_that_does_not_fit_the_shapes(copied, host, refused, name, change):
    with refused(BAD_FILE, rf"is damaged.* at \$.layout.{min(change)}"):
        host.load(with_layout(copied(name), **change))
