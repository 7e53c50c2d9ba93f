"""Reading checkpoints, from folders and from a hub on loopback."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from focus_export.checkpoint import Checkpoint
from focus_export.families import get_family
from focus_runtime import FocusError

COMMIT = "ab" * 20
FIRST_SHARD = "model-00001-of-00003.safetensors"


@pytest.fixture
def llava(models, tmp_path):
    return shutil.copytree(models["llava"], tmp_path / "llava")


def encoder(folder):
    loaded = Checkpoint(get_family("llava"), str(folder)).load()
    return loaded.model, loaded.source


def test_the_language_model_is_neither_needed_nor_loaded(llava):
    for shard in llava.glob("model-0000[23]*"):
        shard.unlink()
    model, _ = encoder(llava)
    assert sum(weight.numel() for weight in model.language_model.parameters()) < 100


@pytest.mark.parametrize("layout", ["saved by transformers", "bin", "bin before torch 1.6"])
def test_other_layouts_hold_the_same_model(llava, tmp_path, layout):
    whole = transformers.LlavaForConditionalGeneration.from_pretrained(llava, dtype=torch.float32)
    whole.save_pretrained(other := tmp_path / "other")
    if layout.startswith("bin"):
        (other / "model.safetensors").unlink()
        torch.save(
            whole.state_dict(),
            other / "pytorch_model.bin",
            _use_new_zipfile_serialization=layout == "bin",
        )
    (model, source), (_, original) = encoder(other), encoder(llava)
    assert source.fingerprint == original.fingerprint
    for part in ("vision_tower", "multi_modal_projector"):
        ours, theirs = (getattr(m, part).state_dict() for m in (model, whole.model))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("multi_modal_projector.linear_2.bias"), "lacks .*linear_2.bias"),
        (lambda t: t.update({"vision_tower.extra": torch.ones(1)}), "no place for .*extra"),
        (lambda t: t.update({"multi_modal_projector.linear_2.bias": torch.ones(1)}), "wrong shape"),
    ],
)
def test_weights_that_do_not_fit_are_never_made_up(llava, change, message):
    tensors = {name: tensor.clone() for name, tensor in load_file(llava / FIRST_SHARD).items()}
    change(tensors)
    save_file(tensors, llava / FIRST_SHARD)
    with pytest.raises(FocusError, match=message):
        encoder(llava)


@pytest.mark.parametrize("name", [FIRST_SHARD, "config.json", "model.safetensors.index.json"])
def test_a_file_that_is_cut_short_is_named(llava, name):
    (llava / name).write_bytes((llava / name).read_bytes()[:200])
    with pytest.raises(FocusError, match=f"Cannot load .*{name}"):
        encoder(llava)


def test_a_pickle_is_never_run(llava, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (llava / "model.safetensors.index.json").unlink()
    torch.save({"vision_tower.x": Payload()}, llava / "pytorch_model.bin")
    with pytest.raises(FocusError, match=r"pytorch_model\.bin"):
        encoder(llava)
    assert not (tmp_path / "ran").exists()


def test_the_wrong_family_names_the_right_one(models):
    with pytest.raises(FocusError, match="Run `focus-export smolvlm`"):
        encoder(models["smolvlm"])


@pytest.fixture
def hub(models):
    """Serves the tiny LLaVA as test/llava, and records the files that are fetched."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            repository, _, rest = self.path.partition("/resolve/")
            file = models["llava"] / rest.rpartition("/")[2]
            status, code = {"/test/llava": (200, ""), "/test/gated": (403, "GatedRepo")}.get(
                repository, (404, "RepoNotFound")
            )
            if status == 200 and not file.is_file():
                status, code = 404, "EntryNotFound"
            data = file.read_bytes() if status == 200 else b""
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha256(data).hexdigest())
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            return data

        def do_GET(self):
            server.fetched.append(self.path.rpartition("/")[2])
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.fetched = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_hub_id_fetches_one_shard_and_then_works_offline(hub, tmp_path):
    script = """
import json, sys
from focus_export.checkpoint import Checkpoint
from focus_export.families import get_family
from focus_runtime import FocusError
for name in sys.argv[1:]:
    try:
        checkpoint = Checkpoint(get_family("llava"), name)
        checkpoint.image_processor(None)
        print(json.dumps(checkpoint.load().source.revision))
    except FocusError as error:
        print(json.dumps(str(error)))
"""

    def outcomes(*names, **variables):
        variables |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path),
        }
        others = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        command = [sys.executable, "-c", script, *names]
        output = subprocess.check_output(command, env=others | variables, text=True)
        return [json.loads(line) for line in output.splitlines()]

    revision, misspelt, gated = outcomes("test/llava", "test/lava", "test/gated")
    assert revision == COMMIT and "spelling" in misspelt and "is gated" in gated
    assert [name for name in hub.fetched if name.endswith(".safetensors")] == [FIRST_SHARD]
    revision, absent = outcomes("test/llava", "test/other", HF_HUB_OFFLINE="1")
    assert revision == COMMIT and "network" in absent
