"""vLLM's inputs, and `generate` and `evaluate` against a mock of its server."""

import json
import re
import shlex
import socket
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from focus_export import cli as exporter
from focus_runtime import FocusError, load, serving
from focus_runtime.cli import main
from focus_runtime.serving.connection import KEY, MAX_REPLY, api_url
from focus_runtime.serving.endpoint import Endpoint, Request
from tests.support import vllm_server
from tests.support.benchmarks import write_coco
from tests.support.pictures import picture
from tests.support.vllm_server import digest, read_part

BACKEND = "onnxruntime"  # the quickest to load
SECRET = "sesame-4711"


@pytest.fixture
def server(monkeypatch):
    monkeypatch.delenv(KEY, raising=False)
    with vllm_server.serving() as running:
        yield running


@pytest.fixture(scope="module")
def llava(exported):
    return load(exported("llava"), BACKEND)


@pytest.fixture(scope="module")
def request_(llava):
    result = llava.encode(picture())
    return Request(serving.chat_request(llava, result, "Why?"), len(result.embeddings), 20)


@pytest.fixture
def generate(command, exported, server):
    def run(*options, name="llava", url=server.url):
        fixed = "--prompt=Why?", f"--backend={BACKEND}", f"--endpoint={url}"
        return command(main, "generate", exported(name), "a.png", *fixed, *options)

    return run


@pytest.fixture
def evaluating(command, exported, server):
    files = write_coco([["dog"], ["bus"], ["cow"], ["dog"]], photos=True)
    options = "--ratio=0.9", f"--backend={BACKEND}", f"--endpoint={server.url}"
    return ["evaluate", exported("llava"), "chair", *files, "--prompt=Why?", *options]


def answers(name):
    lines = Path(f"chair-evaluation/{name}.jsonl").read_text().splitlines()
    return {entry["image"]: entry["answer"] for entry in map(json.loads, lines)}


@pytest.mark.parametrize("name", ["llava", "qwen2.5-vl", "internvl hf"])
def test_the_inputs_hold_the_result_exactly(exported, name):
    engine = load(exported(name), BACKEND)
    result = engine.encode(picture(220, 120))
    grid = [1, *result.grid] if name == "qwen2.5-vl" else None
    part = json.loads(json.dumps(serving.content_part(engine, result)))
    assert np.array_equal(read_part(part)[0], result.embeddings) and read_part(part)[1] == grid
    assert serving.offline_input(engine, result, "Why?") == {
        "messages": [{"role": "user", "content": [part, {"type": "text", "text": "Why?"}]}],
        "tokenization_kwargs": {"add_special_tokens": True},
    }
    image = serving.multi_modal_data(engine, result, torch.from_numpy)["image"]
    if grid:
        assert image["image_grid_thw"].tolist() == [grid]
        image = image["image_embeds"][None]
    assert torch.equal(image, torch.from_numpy(result.embeddings)[None])


def test_what_vllm_would_misread_is_refused(llava, generate, server):
    result = llava.encode(picture())
    for question in ("a<image>b", "</s>", "<|endoftext|>", "<##IMAGE##>"):
        with pytest.raises(FocusError, match="special token"):
            serving.chat_request(llava, result, question)
    assert "1 < 2 > 0" in str(serving.chat_request(llava, result, "1 < 2 > 0"))
    with pytest.raises(FocusError, match="on_device"):
        serving.content_part(llava, replace(result, embeddings=object()))
    status, _, err = generate(name="smolvlm")
    assert status == 1 and "takes no image embeddings for smolvlm" in err and not server.bodies


def test_generate_asks_greedily_with_the_masking_that_was_given(generate, llava, exported, server):
    expected = digest(llava.encode("a.png", ratio=0.9, invert=True).embeddings, "Why?")
    status, out, err = generate("--ratio=0.9", "--invert")
    assert (status, out) == (0, expected + "\n") and "fills" not in err
    wanted = {"model": "tiny", "temperature": 0, "max_tokens": 128, "add_special_tokens": True}
    assert wanted.items() <= server.bodies[0].items() and set(server.keys) == {None}

    result = load(exported("qwen2.5-vl"), BACKEND).encode("a.png")
    server.models = {"tiny": "someone/else"}
    _, out, err = generate("--json", "--length=5", name="qwen2.5-vl", url=f"{server.url}/v1/")
    assert json.loads(out)["text"] == digest(result.embeddings, "Why?", [1, *result.grid])[:4]
    assert "fills its 5 tokens" in err and "The server has someone/else" in err


def test_the_models_name(server):
    server.models = {"a": "one", "b": "one"}
    assert Endpoint(server.url, 5).model == "a"
    server.models["c"] = "two"
    assert Endpoint(server.url, 5, "c").checkpoint == "two"
    for name, fault in ((None, "several models"), ("d", "no model 'd'")):
        with pytest.raises(FocusError, match=f"{fault}.* a, b, c"):
            Endpoint(server.url, 5, name)
    server.models = {}
    assert Endpoint(server.url, 5, "d").model == "d"
    with pytest.raises(FocusError, match=r"not found \(404\)"):
        Endpoint(server.url, 5)


def test_a_template_that_writes_the_start_token_gets_no_second(server, request_):
    server.template_starts = True
    Endpoint(server.url, 5).ask([request_, request_])
    assert [body["add_special_tokens"] for body in server.bodies] == [True, False, False]


def chat(finish_reason="stop", **fields):
    return {"choices": [{"message": {"content": "Yes"}, "finish_reason": finish_reason}], **fields}


@pytest.mark.parametrize(
    ("status", "data", "message"),
    [
        (400, {"error": {"message": f"bad\x1b[2J\n{SECRET} " + "x" * 9999}}, r"bad\[2J \*\*\* x"),
        (404, {"error": {"message": "No such model."}}, r"\(404\): No such model\. Check"),
        (500, {"error": {"message": "Engine died"}}, r"failed \(500\): Engine died"),
        (503, b"", r"failed \(503\): it gives no reason"),
        (200, b"<html>\xff", "not the JSON"),
        (200, {"choices": []}, "not the JSON"),
        (200, {"choices": [{"message": {"content": 5}}]}, "not the JSON"),
        (200, chat("abort"), "gave up on an answer: abort"),
        (200, chat(usage={"prompt_tokens": 9}), "left the image out"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_fault_gets_one_short_line(server, request_, monkeypatch, status, data, message):
    monkeypatch.setenv(KEY, SECRET)
    server.instead = lambda handler, _: handler.reply(status, data)
    with pytest.raises(FocusError, match=message) as raised:
        Endpoint(server.url, 5).ask([request_])
    assert re.fullmatch(".{1,450}", str(raised.value)) and SECRET not in str(raised.value)


def test_a_reply_that_is_cut_short_or_has_no_end(server, request_):
    for data, message in ((b"{", "broke off"), (bytes(MAX_REPLY + 1), "is over 16 MB")):
        server.instead = lambda x, _, data=data: x.reply(200, data, **{"Content-Length": 1 << 40})
        with pytest.raises(FocusError, match=message):
            Endpoint(server.url, 5).ask([request_])


@pytest.mark.parametrize("start", [b"HTTP/1.1 200 OK\r\nX: ", b"HTTP/1.1 200 OK\r\n\r\n"])
def test_the_time_limit_holds_against_a_trickle(server, request_, start):
    def trickle(handler, _):
        handler.wfile.write(start)
        for _ in range(500):
            time.sleep(0.02)
            handler.wfile.write(b"x")

    server.instead, endpoint, began = trickle, Endpoint(server.url, 5), time.monotonic()
    endpoint._seconds = 0.2  # not for the listing, which a busy machine may delay
    with pytest.raises(FocusError, match=r"no whole reply within 0\.2 s"):
        endpoint.ask([request_])
    assert time.monotonic() - began < 3


def test_a_server_that_is_absent_silent_or_takes_no_embeddings(generate, server):
    server.takes_embeddings = False
    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))
        url = "http://{}:{}".format(*own.getsockname())
        outcomes = {"Cannot connect": generate(url=url), "with --enable-mm-embeds": generate()}
        own.listen()
        outcomes["within 0.1 s"] = generate("--timeout=0.1", url=url)
    for message, (status, out, err) in outcomes.items():
        assert (status, out) == (1, "") and message in err.splitlines()[-1]


def test_the_key_goes_to_the_endpoint_alone(generate, server, monkeypatch):
    def fails(message):
        status, out, err = generate()
        return status == 1 and message in err and "sesame" not in out + err

    server.key = SECRET
    assert fails("wants an API key (401)")
    for key, message in (("sesame-0", "refuses the key"), ("sesame\n1", "cannot carry")):
        monkeypatch.setenv(KEY, key)
        assert fails(message)
    monkeypatch.setenv(KEY, SECRET)
    with vllm_server.serving() as other:
        monkeypatch.setenv("http_proxy", other.url)
        monkeypatch.setenv("no_proxy", "")
        assert generate()[0] == 0
        server.instead = lambda x, _: x.reply(307, b"", Location=f"{other.url}/?{SECRET}")
        assert fails(f"redirects to {other.url}") and not other.keys


def test_addresses():
    for end in ("", "/", "/v1", "/v1/", "/v1/chat/completions"):
        assert api_url(f"https://127.0.0.1:81/a{end}") == "https://127.0.0.1:81/a/v1"
    for bad in (
        "",
        "localhost:80",
        "ftp://x",
        "http://",
        "http://x:99999",
        "http://[",
        "http://x:y",
    ):
        with pytest.raises(FocusError, match="such as"):
            api_url(bad)
    for bad in (f"http://me:{SECRET}@x", f"http://x/?key={SECRET}"):
        with pytest.raises(FocusError, match="no user, password or query") as raised:
            api_url(bad)
        assert SECRET not in str(raised.value)


def test_options_that_do_not_apply_are_refused(command, generate, evaluating, exported, server):
    asking = "generate", exported("llava"), "--prompt=Why?"
    decoding = "generate", exported("llada"), "--prompt=Why?"
    for (status, out, err), message in [
        (generate("--temperature=0"), "`temperature` is a decoder's"),
        (generate("--no-stop"), "`stop` is a decoder's"),
        (generate(name="llada"), "`endpoint` is an encoder's"),
        (command(main, *decoding, "--invert"), "`invert` is an encoder's"),
        (command(main, *asking, "a.png"), "Give --endpoint"),
        (command(main, *asking, f"--endpoint={server.url}"), "needs an image"),
        (command(exporter.main, *evaluating, "--model=x"), "use --served-model"),
        (command(exporter.main, *evaluating[:-1], "--timeout=1"), "Give --endpoint too"),
    ]:
        assert (status, out) == (1, "") and message in err
    assert not server.keys


def test_evaluate_asks_a_batch_at_once_and_imports_no_torch(evaluating, llava, server):
    together = threading.Barrier(8, timeout=20)
    server.instead = lambda *_: together.wait() < 0
    code = "import sys, focus_export.cli as c; sys.exit(c.main() or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, *evaluating], check=True)
    for arm, ratio in (("on", 0.9), ("off", 0)):
        assert answers(arm) == {
            path.name: digest(llava.encode(path, ratio=ratio).embeddings, "Why?")
            for path in Path("photos").iterdir()
        }
    assert answers("on") != answers("off")
    assert Path("chair-evaluation/report.html").read_text().count("<img") == 8


def test_evaluate_keeps_its_answers_through_a_failure(command, evaluating, server):
    server.instead = lambda x, _: len(server.bodies) > 4 and x.refuse(500, "Engine died")
    status, out, err = command(exporter.main, *evaluating, "--batch=2")
    assert (status, out) == (1, "") and "Engine died" in err.splitlines()[-1]
    server.instead = lambda *_: False
    status, _, err = command(exporter.main, *evaluating)
    assert status == 0 and "Resumed: 4 answers" in err and len(answers("on")) == 4
    with vllm_server.serving() as other:
        assert command(exporter.main, *evaluating, f"--endpoint={other.url}")[0] == 0
        assert len(other.bodies) == 8
    for server.models in ({"other": None}, {"tiny": "other weights"}):
        status, _, err = command(exporter.main, *evaluating)
        assert status == 0 and "Resumed" not in err


def test_an_image_that_is_too_long_is_left_out(command, evaluating, exported, server):
    picture(400, 400).save("photos/2.png")
    server.context, evaluating[1] = 100, exported("qwen2.5-vl")
    status, _, err = command(exporter.main, *evaluating)
    assert status == 1 and re.search("2.png: .*maximum context length", err)
    assert [image for image, answer in answers("on").items() if not answer] == ["2.png"]


def test_the_manuals_commands_run(command, evaluating, exported, server):
    page = (Path(__file__).parents[2] / "docs/vllm.md").read_text().replace("\\\n", "")
    lines = re.findall(r"^focus-.*", page.replace("http://localhost:8000", server.url), re.M)
    Path("engine").symlink_to(exported("llava")), Path("photo.jpg").symlink_to("a.png")
    Path("val2017").symlink_to("photos"), Path("instances.json").symlink_to("objects.json")
    for program, *arguments in map(shlex.split, lines):
        run = main if program == "focus-run" else exporter.main
        assert command(run, *arguments, f"--backend={BACKEND}")[0] == 0
    assert len(lines) == 2 and server.bodies[-1]["stop"] == ["."]


def test_ratio_0_asks_with_the_unmodified_embeddings(generate, server):
    assert [generate(option)[0] for option in ("--ratio=0", "--strategy=none", "--ratio=0.9")] == [
        0,
        0,
        0,
    ]
    unmodified, none, masked = server.bodies
    assert unmodified == none != masked
