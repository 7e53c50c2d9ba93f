"""What the real hub client makes of a hub on loopback that fails in each way."""

import hashlib
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import transformers
from huggingface_hub import constants, file_download
from tokenizers import Tokenizer, models

from focus_export.repository import Repository
from focus_runtime import FocusError

COMMIT = "ab" * 20
SHARD = "model.safetensors"
FILES = {
    "config.json": b'{"model_type": "llama"}',
    "tokenizer.json": Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a")).to_str().encode(),
    SHARD: bytes(100_000),
}
HANG = "hang"


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, data = self.server, FILES.get(self.path.rpartition("/")[2], b"")
        hub.requests += 1
        if hub.answer == HANG:
            hub.done.wait(5)
            return b""
        status, headers = hub.answer or ((200, {}) if data else (404, code("EntryNotFound")))
        data = data if status == 200 else b""
        self.send_response(status)
        usual = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(data).hexdigest()}
        for header in (usual | headers | {"Content-Length": str(len(data))}).items():
            self.send_header(*header)
        self.end_headers()
        return data

    def do_GET(self):
        data = self.do_HEAD()
        if self.server.cuts:
            self.server.cuts -= 1
            data = data[: len(data) // 2]
        self.wfile.write(data)

    def log_message(self, *_):
        pass


def code(name):
    return {"X-Error-Code": name}


def point_at(port, monkeypatch):
    endpoint = f"http://127.0.0.1:{port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(transformers.utils.hub, "_hf_api", None)  # which keeps its endpoint


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(file_download, "time", SimpleNamespace(sleep=lambda _: None))
    monkeypatch.delenv("HF_TOKEN", raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.answer, server.cuts, server.requests, server.done = None, 0, 0, threading.Event()
        point_at(server.server_port, monkeypatch)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.done.set()
        server.shutdown()


@pytest.fixture
def fails(caplog, recwarn, monkeypatch):
    """`fails(message, call)`, with one line and nothing else said."""
    monkeypatch.setattr(file_download.logger, "handlers", [caplog.handler])

    def check(message, call=lambda: Repository("test/model")):
        with pytest.raises(FocusError, match=message) as caught:
            call()
        assert "\n" not in str(caught.value) and not caplog.records and not recwarn.list

    return check


@pytest.fixture(params=["ours", "transformers'"])
def download(request, hub):
    """Of the weights. transformers fetches those of a language model itself."""
    repository = Repository("test/model")
    if request.param == "ours":
        return lambda: repository.file(SHARD)
    return lambda: repository.pretrained(transformers.LlamaModel)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((401, code("GatedRepo")), "is gated. Accept its terms"),
        ((403, code("GatedRepo")), "is gated. Accept its terms"),
        ((401, code("RepoNotFound")), "Check the spelling"),
        ((404, code("RepoNotFound")), "Check the spelling"),
        ((403, {"X-Error-Message": "Not for this token."}), "403, Not for this token. Check your"),
        ((429, {"Retry-After": "300"}), "limiting requests. Wait"),
        ((500, {}), "answered 500.* Try later"),
        ((503, {}), "answered 503.* Try later"),
    ],
)
def test_a_refusal_is_explained_after_one_request(hub, fails, answer, message):
    hub.answer = answer
    fails(message)
    assert hub.requests == 1


@pytest.mark.parametrize(
    "headers",
    [
        {"X-Error-Message": "Invalid credentials in Authorization header"},
        code("RepoNotFound"),
        code("GatedRepo"),
    ],
)
def test_a_bad_token_is_blamed_and_not_the_model(hub, fails, monkeypatch, headers):
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    hub.answer = 401, headers
    fails("refused the token. Correct HF_TOKEN")


def test_a_token_that_was_copied_in_short(hub, fails, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_ab…")
    fails("no token has. Correct HF_TOKEN")


@pytest.mark.parametrize("revision", [None, COMMIT])
def test_a_name_that_no_model_can_have(hub, fails, revision):
    fails("Check the spelling", lambda: Repository("test/a/model", revision))


def test_a_commit_that_is_gone(hub, fails):
    hub.answer = 404, code("RevisionNotFound")
    fails(f"no longer has commit {COMMIT}", lambda: Repository("test/model", COMMIT))


def test_no_network(hub, fails, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        point_at(deaf.getsockname()[1], monkeypatch)
        fails("connection to the hub failed.* Check the network")


def test_offline(hub, fails, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    fails("HF_HUB_OFFLINE forbids the network. Unset it")
    assert hub.requests == 0


def test_a_hub_that_hangs_is_waited_for_once(hub, fails, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.3)
    hub.answer = HANG
    fails("timed out.* Check the network")
    assert hub.requests <= 1


@pytest.mark.parametrize("answer", [HANG, (503, {})])
def test_what_is_cached_outlasts_the_hub(hub, fails, monkeypatch, answer):
    Repository("test/model").pretrained(transformers.PreTrainedTokenizerFast)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.3)
    hub.answer, hub.requests = answer, 0
    repository = Repository("test/model")
    assert repository.revision == COMMIT
    assert repository.pretrained(transformers.PreTrainedTokenizerFast).vocab == {"a": 0, "b": 1}
    assert hub.requests <= 2
    fails("timed out|answered 503", lambda: repository.pretrained(transformers.LlamaModel))


def test_an_outage_does_not_hide_another_fault(hub, monkeypatch):
    monkeypatch.setitem(FILES, "config.json", b'{"model_type": "unheard-of"}')
    repository = Repository("test/model")
    hub.answer = 503, {}
    with pytest.raises(FocusError, match=r"(?s)unheard-of.*If a file is missing: the hub answered"):
        repository.pretrained(transformers.AutoConfig)


def test_a_download_that_is_cut_once_goes_on(hub):
    repository = Repository("test/model")
    hub.cuts = 1
    assert repository.file(SHARD).read_bytes() == FILES[SHARD] and not hub.cuts


def test_a_download_that_is_always_cut(hub, fails, download):
    hub.cuts = 100
    fails("connection to the hub failed.* run this again", download)


def test_a_file_that_cannot_fit_is_not_started(hub, fails, download, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=50_000))
    hub.cuts = 1
    fails("too full. Free some space", download)
    assert hub.cuts == 1


def test_a_disk_that_fills_up(fails, download, monkeypatch):
    get = file_download.http_get
    with open("/dev/full", "wb", buffering=0) as full:
        monkeypatch.setattr(
            file_download, "http_get", lambda url, _, **rest: get(url, full, **rest)
        )
        fails("too full. Free some space", download)


def test_a_mount_that_reports_no_space_is_tried(hub, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    assert Repository("test/model").file(SHARD).read_bytes() == FILES[SHARD]
