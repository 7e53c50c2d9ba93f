"""What is installed: the commands, the C interface and the manual's first program."""

import re
import shlex
import subprocess

import numpy as np
import pytest

from focus_runtime import load
from tests.support.cpp_host import ROOT
from tests.support.pictures import picture, relative_error


@pytest.fixture
def run(built, tmp_path):
    picture().save(tmp_path / "photo.png")

    def call(program, *arguments):
        command = [built / "prefix/bin" / program, *map(str, arguments)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        return done.returncode, done.stdout, done.stderr

    return call


def test_focus_encode(exported, run, tmp_path):
    folder = exported("smolvlm")
    status, _, said = run("focus-encode", folder, "photo.png", "out.npy", "--ratio", 0.5)
    expected = load(folder).encode(picture(), ratio=0.5).embeddings
    assert status == 0 and said.startswith("Running on")
    assert relative_error(saved := np.load(tmp_path / "out.npy"), expected) <= 1e-5

    for arguments, words in [
        (("absent.png", "out.npy"), "absent.png"),
        (("photo.png", "photo.png"), "must end in .npy"),
        (("photo.png", "nowhere/out.npy"), "Cannot write nowhere/out.npy: No such"),
        (("photo.png", "out.npy", "--ratio", "0,5"), "not a number"),
        (("photo.png", "out.npy", "--ratio"), "needs a value"),
        (("photo.png", "out.npy", "--fast", 1), "no option --fast"),
    ]:
        status, _, said = run("focus-encode", folder, *arguments)
        assert status == 1 and words in said
    assert np.array_equal(np.load(tmp_path / "out.npy"), saved)
    assert {path.name for path in tmp_path.iterdir()} == {"photo.png", "out.npy"}


def test_focus_generate(exported, run):
    engine = load(folder := exported("mmada", max_pixels=128 * 128), "cpu")
    (part,) = (part for part in engine.manifest.layout.prompt if hasattr(part, "before"))
    question = engine.prompter.encode(f"{part.before}Why?{part.after}")
    status, out, said = run(
        "focus-generate", folder, "photo.png", *question, "--length", 4, "--steps", 2
    )
    assert status == 0 and "uncalibrated" in said
    assert (
        list(map(int, out.split()))
        == engine.generate(picture(), "Why?", length=4, steps=2).ids.tolist()
    )


@pytest.mark.parametrize("program", ["focus-encode", "focus-generate", "focus-build"])
def test_help(run, program):
    assert run(program, "--help")[0] == 0 and f"Example: {program}" in run(program, "--help")[1]
    assert run(program)[0] == 2


@pytest.mark.parametrize("build", ["installed", "address"])
def test_null_and_wrongly_sized_arguments(exported, built, run, build):
    folders = exported("qwen2.5-vl"), exported("mmada", max_pixels=128 * 128)
    status, out, said = run(built / build / "misuse", *folders, "photo.png")
    assert status == 0, out + said


def test_the_library_exports_its_header_and_nothing_else(built):
    (library,) = built.glob("prefix/lib*/libfocus.so.1")
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True)
    header = (built / "prefix/include/focus.h").read_text().partition("visibility pop")[0]
    declared = {f"{name}@@FOCUS_1" for name in re.findall(r"(focus_\w+)\(", header)}
    assert set(symbols.split()[2::3]) == {*declared, "FOCUS_1"}


def test_the_manuals_first_program(exported, built, run, tmp_path):
    manual = (ROOT / "docs/cpp.md").read_text()
    for language, name in (("cmake", "CMakeLists.txt"), ("cpp", "main.cpp")):
        (tmp_path / name).write_text(re.search(rf"```{language}\n(.*?)```", manual, re.S)[1])
    commands = re.search(r"```sh\n(cmake -B build .*?)```", manual, re.S)[1]
    (tmp_path / "engine").symlink_to(exported("llava"))
    picture().save(tmp_path / "photo.jpg")
    script = commands.replace("~/.local", shlex.quote(str(built / "prefix")))
    out = subprocess.check_output(["bash", "-ec", script], cwd=tmp_path, text=True)
    tokens, width = load(exported("llava")).encode(picture()).embeddings.shape
    assert out.endswith(f"{tokens} x {width}\n")
