"""Decoders' checkpoints, their image tokenizers, and their verification."""

import json
import shutil

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import PreTrainedTokenizerFast

from focus_export import cli
from focus_export.decoders import pieces, source
from focus_export.decoders.export import export
from focus_export.decoders.reference import expected_step
from focus_export.decoders.source import DecoderSource
from focus_export.families import get_decoder_family
from focus_export.staging import save_graph
from focus_runtime import FocusError, MismatchError, load
from focus_runtime.backends.decoder import decoder_inputs
from focus_runtime.backends.sessions import cpu_session, session_runner
from focus_runtime.bundle import write_bundle
from focus_runtime.decoding.probe import allowed_error
from focus_runtime.decoding.prompt import Question, Tokens
from focus_runtime.manifest import read_manifest
from tests.support import decoders
from tests.support.decoders import masked, random_bundle
from tests.support.pictures import picture

SHARD = "model-00001-of-00001.safetensors"
NORM = "model.transformer.ln_f.weight"


@pytest.fixture
def checkpoint(decoder_models, tmp_path):
    return shutil.copytree(decoder_models["llada"]["model"], tmp_path / "checkpoint")


@pytest.mark.parametrize("attention", [False, True])
def test_luminas_tokenizer_equals_diffusers(tmp_path, attention):
    from diffusers import VQModel
    from diffusers.image_processor import VaeImageProcessor

    sizes = {"mid_block_add_attention": True, "vq_embed_dim": 4} if attention else {}
    folder = decoders.write_vq(tmp_path, **sizes)
    module = get_decoder_family("lumina").image_tokenizer(None, str(folder))
    save_graph(module.trace(), tmp_path / "vq.onnx")
    session, stock = cpu_session(tmp_path / "vq.onnx"), VQModel.from_pretrained(folder / "vqvae")
    for size in ((32, 32), (256, 64), (96, 352)):
        image = picture(*size)
        codes, latents = session.run(None, {"pixels": np.asarray(image)})
        with torch.inference_mode():
            pixels = VaeImageProcessor(vae_scale_factor=16, do_normalize=False).preprocess(image)
            expected = stock.encode(pixels).latents
            assert np.array_equal(codes.ravel(), stock.quantize(expected)[2][2])
        assert np.abs(latents - expected[0].numpy()).max() < 1e-4
    assert len(np.unique(codes)) > 20


def test_luminas_sizes_fill_the_area_up_to_four_to_one():
    sizes = get_decoder_family("lumina").preprocessing(1024 * 1024, 16).sizes
    assert (sizes[0], sizes[-1], len(sizes)) == ((2048, 512), (512, 2048), 97)
    assert {(1024, 1024), (1184, 864), (864, 1184)} < set(sizes)
    assert all(0.9 < width * height / 2**20 <= 1 for width, height in sizes)


def test_a_base_model_takes_the_prompt_as_it_is(decoder_models):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(decoder_models["mmada"]["model"])
    tokenizer.chat_template, tokenizer.add_bos_token = None, True
    prompt = get_decoder_family("llada").layout(tokenizer).prompt
    assert prompt == (Tokens((decoders.BOS,)), Question("", "", False), Tokens(()))


def test_llada_answers_text_and_keeps_its_bundle(decoder_models, exported, command):
    write_bundle("uvc.bundle", random_bundle(read_manifest(exported("mmada"))))
    model = decoder_models["mmada"]["model"]
    status, out, _ = command(
        cli.main, "llada", "--model", model, "--out=e", "--bundle=uvc.bundle", "--json"
    )
    assert status == 0 and json.loads(out)["verification"]["passed"]
    engine = load("e")
    assert engine.generate(None, "Why?", length=2).calibrated
    with pytest.raises(FocusError, match="no image tokenizer"):
        engine.generate("a.png", "Why?")


def test_weights_are_stored_once_at_their_own_size(exported, decoder_models):
    graph = ir.load(exported("mmada") / "decoder.onnx").graph
    stored = sum(
        w.const_value.nbytes for n, w in graph.initializers.items() if n not in ("cos", "sin")
    )
    original = sum(
        t.nbytes for t in load_file(f"{decoder_models['mmada']['model']}/{SHARD}").values()
    )
    assert original < stored < 1.001 * original
    for name in ("decoder", "sampler", "image_tokenizer"):
        onnx.checker.check_model(exported("mmada") / f"{name}.onnx", full_check=True)
        assert b"site-packages" not in (exported("mmada") / f"{name}.onnx").read_bytes()


def test_the_last_layer_works_on_the_wanted_rows_alone(exported):
    graph = ir.load(exported("llada") / "decoder.onnx").graph
    lengths = [
        str(node.inputs[0].shape[1])
        for node in graph
        if node.op_type == "MatMul" and len(node.inputs[1].shape) == 2
    ]
    # Two whole layers, then keys and values; the rest of the last layer, and the head.
    assert (lengths.count("fresh"), lengths.count("rows"), len(lengths)) == (16, 6, 22)


def test_pieces_give_the_whole_graphs_result(exported, tmp_path, monkeypatch):
    path, ids = exported("llada") / "decoder.onnx", masked(9, 3)
    shift = np.ones((3, 2, 16), np.float32)
    shapes = read_manifest(path.parent).shapes
    feeds = decoder_inputs(shapes, [ids], [ids == ids[-1]], [[9, 11]], shift, guidance=1)
    saved = []
    monkeypatch.setattr(pieces, "MOST_WEIGHTS", 4000)
    monkeypatch.setattr(pieces, "save_graph", lambda *a: (saved.append(a), save_graph(*a)))
    results = pieces.run_in_pieces(ir.load(path), feeds, tmp_path)
    assert len(saved) > 8
    for name, expected in session_runner(cpu_session(path))(feeds).items():
        assert np.abs(results[name] - expected).max() < 1e-4


def test_a_widened_pickled_copy_has_the_same_values_and_fingerprint(checkpoint, monkeypatch):
    original = DecoderSource("llada", str(checkpoint))
    fingerprint, head = original.source.fingerprint, original.streamed(source.HEAD).numpy()
    tensors = {name: tensor.float() for name, tensor in load_file(checkpoint / SHARD).items()}
    for file in checkpoint.glob("model*"):
        file.unlink()
    torch.save(tensors, checkpoint / "pytorch_model.bin")
    monkeypatch.setattr(source, "BLOCK_VALUES", 1000)
    copy = DecoderSource("llada", str(checkpoint))
    assert copy.source.fingerprint == fingerprint
    assert np.array_equal(copy.streamed(source.HEAD, slice(100, 900)).numpy(), head[100:])


def test_what_would_overflow_fp16_stays_in_fp32(tmp_path, no_gpu, monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setattr("focus_export.publishing.build_engines", lambda _: None)
    scales = {"blocks.1.up_proj.weight": 3e3, "blocks.1.ff_out.weight": 300}
    model = str(decoders.write_decoder(tmp_path / "loud", scales=scales))
    options = {"model": model, "target": "tensorrt", "precision": "fp16"}
    assert export("llada", tmp_path / "engine", **options).verification.passed
    monkeypatch.setattr("focus_export.decoders.export.past_limit", lambda *_: set())
    with pytest.raises(MismatchError, match="FAILED: logits"):
        export("llada", tmp_path / "engine", **options)
    assert load(tmp_path / "engine", "onnxruntime").unmask(masked(5, 2)).shape == (7,)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t, c: t.pop(NORM), f"lacks {NORM}"),
        (lambda t, c: t.update(extra=torch.ones(1)), "has no place for extra"),
        (lambda t, c: t.update({NORM: torch.ones(32, dtype=torch.int8)}), "not quantized"),
        (lambda t, c: c.update(mlp_hidden_size=48), "has the wrong shape"),
        (lambda t, c: c.update(alibi=True), "sets alibi to True"),
        (lambda t, c: c.update(n_kv_heads=1), "sets n_kv_heads to 1"),
        (lambda t, c: c.update(n_heads=5), "Cannot load"),
        (lambda t, c: c.update(mask_token_id=700), "id 700 is needed"),
        (lambda t, c: c.pop("d_model"), "d_model"),
        (lambda t, c: c.update(model_type="llava"), "Run `focus-export llava`"),
    ],
)
def test_a_checkpoint_that_is_not_llada_is_refused(checkpoint, command, change, message):
    tensors = {name: tensor.clone() for name, tensor in load_file(checkpoint / SHARD).items()}
    config = json.loads((checkpoint / "config.json").read_text())
    change(tensors, config)
    save_file(tensors, checkpoint / SHARD)
    (checkpoint / "config.json").write_text(json.dumps(config))
    status, _, err = command(cli.main, "llada", "--model", checkpoint, "--out", "engine")
    assert status == 1 and message in err


@pytest.mark.parametrize(
    ("family", "model", "options", "message"),
    [
        ("mmada", "llada", [], "run `focus-export llada`"),
        ("mmada", "lumina", [], "Run `focus-export lumina`"),
        ("lumina", "mmada", [], "`focus-export mmada`"),
        ("mmada", "mmada", ["--image-tokenizer", "./absent"], "Give --image-tokenizer"),
        ("lumina", "lumina", ["--max-pixels", 100], "16384 to 1048576"),
        ("lumina", "lumina", ["--max-length", 4096], "4608 to 65536"),
        ("llava", "mmada", [], "`focus-export mmada`"),
    ],
)
def test_a_mistake_gets_one_message(decoder_models, command, family, model, options, message):
    arguments = [family, "--model", decoder_models[model]["model"], "--out", "engine", *options]
    status, out, err = command(cli.main, *arguments)
    assert (status, out) == (1, "") and message in err and err.count("\n") == 1


@pytest.mark.parametrize("content", ["{}", '{"added_tokens": [], "model": 3}', "{"])
def test_a_damaged_tokenizer_gets_one_message(checkpoint, command, content):
    (checkpoint / "tokenizer.json").write_text(content)
    status, _, err = command(cli.main, "llada", "--model", checkpoint, "--out", "engine")
    assert status == 1 and "Cannot load" in err and err.count("\n") == 1


def test_verify_runs_a_photo_and_sees_another_image_tokenizer(exported, command, tmp_path):
    status, out, _ = command(cli.main, "verify", exported("mmada"), "a.png", "--json")
    findings = json.loads(out)["findings"]
    assert status == 0 and findings["codes"] > 0.999
    assert 0 < findings["distances"]["logits"]["relative_error"] < 1e-4
    other = decoders.write_magvit(tmp_path / "other", depths=(1,) * 5)
    status, out, _ = command(cli.main, "verify", exported("mmada"), "--image-tokenizer", other)
    assert status == 1 and "FAILED: latents, codes" in out
    assert command(cli.main, "verify", exported("lumina"))[0] == 0


def test_the_bound_follows_the_source_models_sensitivity_and_can_always_fail(exported, tmp_path):
    sharp = decoders.write_decoder(
        tmp_path / "sharp", decoders.TEXT_ONLY | {"n_layers": 10}, scales={"q_proj.weight": 5}
    )
    gain = expected_step(DecoderSource("llada", str(sharp)), masked(28, 4))["logits_gain"]
    usual = np.load(exported("llada") / "probe.npz")["logits_gain"]
    assert 1 < usual < 5 < 20 < gain
    assert allowed_error("fp32", usual) == 1e-4 < allowed_error("fp32", gain) < 1e-2
    assert allowed_error("bf16", 1e9) == 0.5
