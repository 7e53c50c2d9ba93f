"""Input past a limit of docs/limits.md is refused at once, and in little memory."""

import json
import struct
import subprocess
import sys
import time
import zlib

import pytest
from PIL import Image

from focus_export.cli import main
from focus_runtime.images import read_image
from tests.support.pictures import picture

CAPPED = """
import json, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
from focus_runtime.cli import main
for arguments in json.load(sys.stdin):
    print(main([*arguments, "--backend=onnxruntime"]), file=sys.stderr)
"""


def claim_size(path, width, height):
    """A PNG whose header says so."""
    Image.new("RGB", (1, 1)).save(path)
    data = bytearray(path.read_bytes())
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)


def test_the_runtime_under_a_cap_on_memory_and_time(exported, tmp_path):
    claim_size(tmp_path / "huge.png", 16385, 16384)
    Image.new("RGB", (100_000, 1)).save(tmp_path / "long.png")
    picture().save(tmp_path / "a.png")
    decoder = ["generate", str(exported("mmada", max_pixels=128 * 128))]
    cases = {
        "limit of 268 megapixels": ["encode", str(exported("llava")), "huge.png", "--out=a.npz"],
        "pads up to 16384 px": ["encode", str(exported("shikra")), "long.png", "--out=a.npz"],
        "Scale it down": [*decoder, "huge.png", "--prompt=Why?"],
        "up to 1048576 characters": [*decoder, "a.png", "--prompt", "x" * 20_000_000],
        "engine holds 4096": [*decoder, "a.png", "--prompt", "word " * 200_000],
        "larger --max-length": [*decoder, "a.png", "--prompt=Why?", f"--length={10**12}"],
    }
    done = subprocess.run(
        [sys.executable, "-c", CAPPED],
        input=json.dumps([*cases.values()]),
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    messages = done.stderr.split("\n1\n")[:-1]
    assert done.returncode == 0, done.stderr
    assert all(words in message for words, message in zip(cases, messages, strict=True)), messages


def test_a_phones_200_megapixels_are_within_the_limit(tmp_path):
    claim_size(tmp_path / "a.png", 16320, 12240)
    with pytest.warns(Image.DecompressionBombWarning), pytest.raises(Exception, match="truncated"):
        read_image(tmp_path / "a.png")  # so it got as far as the pixels, which this file lacks


@pytest.mark.parametrize(
    ("name", "option", "message"),
    [
        ("qwen2.5-vl", f"--max-pixels={10**12}", "from 784 to 67108864"),
        ("mmada", f"--max-length={10**12}", "65536"),
    ],
)
def test_an_exports_limits(command, models, decoder_models, name, option, message):
    if name in models:
        source = ["--model", models[name], "--source-layers=1-2", "--focus-layers=3-4"]
    else:
        source = [
            f"--{key.replace('_', '-')}={value}" for key, value in decoder_models[name].items()
        ]
    start = time.process_time()
    status, _, err = command(main, name, *source, option, "--out=engine")
    assert status == 1 and message in err and time.process_time() - start < 10
    with pytest.raises(SystemExit):
        command(main, name, *source, f"--max-batch={10**9}", "--out=engine")


def test_a_language_model_is_not_loaded_for_a_prompt_that_it_cannot_hold(command, exported):
    for option, message in (
        ("--prompt=" + "x" * 20_000_000, "characters"),
        (f"--max-new-tokens={10**12}", "holds 4096"),
    ):
        status, _, err = command(main, "describe", exported("llava"), "a.png", option)
        assert status == 1 and message in err and "Loading the language model" not in err
