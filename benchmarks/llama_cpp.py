"""examples/llama-cpp against `focus-export describe`: the same greedy tokens, in fp32."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.common import export, parser, row, timed
from focus_calibration.evaluation.answerer import Prompt
from focus_export import greedy
from focus_export.language_model import LanguageModel
from focus_runtime import load
from focus_runtime.folder import open_folder
from focus_runtime.images import read_image
from focus_runtime.manifest import EncoderManifest
from tests.support.checkpoints import write_json
from tests.support.cpp_host import BUILT, ROOT
from tests.support.layouts import write_qwen
from tests.support.pictures import picture

try:
    import gguf
except ImportError:
    raise SystemExit(
        "This needs PyPI's gguf: run `pip install --no-deps --target DIR gguf==0.19.0`, and set "
        "PYTHONPATH=DIR."
    ) from None

LLAMA_CPP = "llama.cpp=9222=cpu*"
PROMPT = Prompt("Describe this image in detail.", 20)
FP32 = ("--target", "cpu", "--precision", "fp32", "--no-verify")
MASKING = ("--strategy", "dpp", "--ratio", "0.35")
PHOTOS = {1: 8, 5: 2}  # for each --max-tiles
QWEN_SIZES = [(220, 120), (60, 400), (333, 333), (1000, 700)]  # the last fills two batches


def build(work: Path) -> Path:
    def run(*words: object) -> None:
        subprocess.run(list(map(str, words)), stdout=sys.stderr, check=True)

    library, out = work / "library", work / "build"
    if not (library / "conda-meta").exists():
        channel = ("--override-channels", "--channel", "conda-forge")
        run("micromamba", "create", "--quiet", "--yes", "--prefix", library, *channel, LLAMA_CPP)
    run(ROOT / "scripts/build-cpp", "installed")
    prefixes = f"-DCMAKE_PREFIX_PATH={BUILT / 'prefix'};{library}"
    run("cmake", "-S", ROOT / "examples/llama-cpp", "-B", out, prefixes)
    run("cmake", "--build", out)
    return out / "focus-llama"


def write_gguf(language: LanguageModel, path: Path) -> None:
    """SmolVLM's language model, a plain Llama, or Qwen2.5-VL's."""
    model, text = language.model, language.checkpoint.config.text_config
    sections = text.rope_parameters.get("mrope_section")
    architecture = gguf.MODEL_ARCH.QWEN2VL if sections else gguf.MODEL_ARCH.LLAMA
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_context_length(text.max_position_embeddings)
    writer.add_embedding_length(text.hidden_size)
    writer.add_feed_forward_length(text.intermediate_size)
    writer.add_block_count(text.num_hidden_layers)
    writer.add_head_count(text.num_attention_heads)
    writer.add_head_count_kv(text.num_key_value_heads)
    writer.add_layer_norm_rms_eps(text.rms_norm_eps)
    writer.add_rope_freq_base(text.rope_parameters["rope_theta"])
    if sections:
        writer.add_rope_dimension_sections([*sections, 0])
    writer.add_tokenizer_pre("qwen2" if sections else "smollm")
    add_vocabulary(writer, language.prompts.processor.tokenizer, text.vocab_size)
    writer.add_eos_token_id(model.generation_config.eos_token_id)

    names = gguf.get_tensor_name_map(architecture, text.num_hidden_layers)
    tensors = model.get_decoder().state_dict(prefix="model.")
    tensors["lm_head.weight"] = model.get_output_embeddings().weight.detach()
    half = text.hidden_size // text.num_attention_heads // 2
    for name, tensor in tensors.items():
        # llama.cpp's Llama rotates neighbours, where transformers' rotates a head's two halves.
        if not sections and name.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = tensor.unflatten(0, (-1, 2, half)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), tensor.cpu().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_vocabulary(writer: Any, tokenizer: Any, size: int) -> None:
    tokens = tokenizer.convert_ids_to_tokens(range(size))
    special = {n for n, token in tokenizer.added_tokens_decoder.items() if token.special}
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list([token or f"[unused {n}]" for n, token in enumerate(tokens)])
    writer.add_token_types(
        [gguf.TokenType.CONTROL if n in special else gguf.TokenType.NORMAL for n in range(size)]
    )
    writer.add_token_merges([*map(" ".join, merges)] or ["<unk> <unk>"])  # llama.cpp needs one
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_add_bos_token(tokenizer.encode("") == [tokenizer.bos_token_id])


def random_qwen(work: Path) -> Path:
    """A tiny one's engine folder."""
    if not (model := work / "qwen-tiny").exists():
        settings = write_qwen(model) / "config.json"
        # With the usual base, such small heads would hardly turn with the row or the column.
        write_json(settings, json.loads(settings.read_text()) | {"rope_theta": 10.0})
    layers = ("--source-layers", "1-2", "--focus-layers", "3-4")
    timed("qwen2.5-vl", *FP32, *MASKING, *layers, "--model", model, "--out", work / "qwen-engine")
    return work / "qwen-engine"


def clocked(answer: Callable[[Path], list[int]], photo: Path) -> tuple[list[int], np.ndarray]:
    """With its wall and CPU seconds, those of any process that it runs included."""

    def now() -> np.ndarray:
        return np.array([time.perf_counter(), sum(os.times()[:4])])

    start = now()
    return answer(photo), now() - start


def compare(case: str, program: Path, folder: Path, photos: Sequence[Path], model: Path) -> None:
    opened = open_folder(folder, EncoderManifest)
    engine, language = load(opened), LanguageModel(opened)
    write_gguf(language, model)

    def ask(photo: Path) -> list[int]:
        options = ("--max-new-tokens", str(PROMPT.max_tokens), "--print", "ids")
        ids = subprocess.check_output([program, folder, model, photo, PROMPT.text, *options])
        return [*map(int, ids.split())]

    def describe(photo: Path) -> list[int]:
        """That command's steps with masking, short of turning the tokens into text."""
        result = engine.encode(image := read_image(photo))
        rows = [language.row(image, result.grid, PROMPT)]
        group = language.group(torch.from_numpy(result.embeddings), result.grid, rows)
        return greedy.generate(language.model, [group])[0]

    ask(photos[0])  # the first load of a folder checks its files and compiles its graphs
    (ours, our_times), (theirs, their_times) = (
        zip(*(clocked(answer, photo) for photo in photos), strict=True)
        for answer in (ask, describe)
    )
    differing = [x for x in zip(photos, ours, theirs, strict=True) if x[1] != x[2]]
    for photo, *answers in differing:
        print(photo.name, *answers, sep="\n  ", file=sys.stderr)
    seconds = ("{:.1f} ({:.1f})".format(*np.median(x, axis=0)) for x in (our_times, their_times))
    row(case, f"{len(photos) - len(differing)} of {len(photos)}", *seconds)


def main() -> None:
    arguments = parser(__doc__, families=False).parse_args()
    (work := arguments.work.absolute() / "llama.cpp").mkdir(parents=True, exist_ok=True)
    program, photos = build(work), sorted(arguments.photos.glob("*.jpg"))
    row("model", "same tokens", "focus-llama, s (CPU s)", "describe once loaded, s (CPU s)")
    for tiles, count in PHOTOS.items():
        options = ("--source-layers", "2-6", "--focus-layers", "7-10", "--max-tiles", str(tiles))
        folder = export("smolvlm", work, *FP32, *MASKING, *options)[0]
        case = f"SmolVLM-256M, `--max-tiles {tiles}`"
        compare(case, program, folder, photos[:count], work / "smolvlm.gguf")
    pictures = [work / f"{width}x{height}.png" for width, height in QWEN_SIZES]
    for size, path in zip(QWEN_SIZES, pictures, strict=True):
        picture(*size).save(path)
    compare("A tiny random Qwen2.5-VL", program, random_qwen(work), pictures, work / "qwen.gguf")


if __name__ == "__main__":
    main()
