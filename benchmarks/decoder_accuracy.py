"""What each precision costs a decoder with trained weights, which have outliers that random lack.

As a small stand-in for a LLaDA, this takes SmolVLM-256M's language model, a Llama of 30
layers, under LLaDA's names. It was trained with a causal mask, and here runs without one.
"""

import shutil
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import AutoModelForImageTextToText, AutoTokenizer

from benchmarks.common import parser, row
from focus_export.decoders.export import export
from focus_export.decoders.source import HEAD, published_name
from focus_export.families import ENCODERS
from focus_passes import rounded_weights
from focus_runtime.comparison import distance
from focus_runtime.manifest import PROBE
from tests.support.checkpoints import write_json
from tests.support.published import Published

MASK = 3
SENTENCE = (
    "<|im_start|>User: Describe this image.<end_of_utterance>\n"
    "Assistant: A dog sits on a wooden bench in the park, next to a"
)
TYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def as_llada(folder: Path) -> str:
    whole = AutoModelForImageTextToText.from_pretrained(ENCODERS["smolvlm"], dtype="bfloat16")
    model, config = whole.model.text_model, whole.config.text_config
    tensors = {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
    tensors[HEAD] = whole.lm_head.weight.detach().clone()
    for name, tensor in tensors.items():
        if name.endswith(("k_proj.weight", "v_proj.weight")):  # each head gets its own copy
            groups = tensor.unflatten(0, (config.num_key_value_heads, -1))
            copies = config.num_attention_heads // config.num_key_value_heads
            tensors[name] = groups.repeat_interleave(copies, 0).flatten(0, 1)
    tokenizer = AutoTokenizer.from_pretrained(ENCODERS["smolvlm"])
    tokenizer.chat_template = (
        "<|im_start|>User: {{ messages[0].content }}<end_of_utterance>\nAssistant:"
    )
    tokenizer.save_pretrained(folder)
    save_file({published_name(n): t for n, t in tensors.items()}, folder / "model.safetensors")
    settings = {
        "model_type": "llada",
        "d_model": config.hidden_size,
        "n_layers": config.num_hidden_layers,
        "n_heads": config.num_attention_heads,
        "mlp_hidden_size": config.intermediate_size,
        "vocab_size": config.vocab_size,
        "rope_theta": config.rope_parameters["rope_theta"],
        "mask_token_id": MASK,
        "eos_token_id": tokenizer.eos_token_id,
    }
    write_json(folder / "config.json", settings)
    return str(folder)


@torch.inference_mode()
def on_a_sentence(model: str, bits: int) -> str:
    """What rounding the weights does to the model as it was trained: causal, and with no masks."""
    llama = Published(model).model
    ids = torch.tensor([AutoTokenizer.from_pretrained(model)(SENTENCE)["input_ids"]])
    exact = llama(ids).logits.numpy()
    for layer in llama.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = torch.from_numpy(rounded_weights(layer.weight.numpy(), bits))
    rounded = llama(ids).logits.numpy()
    same = np.mean(rounded.argmax(-1) == exact.argmax(-1))
    return f"on {ids.numel()} tokens {distance(rounded, exact).relative_error:.1e}, {same:.0%} same"


def main() -> None:
    work = parser(__doc__, families=False).parse_args().work / "decoder-accuracy"
    model = as_llada(work / "model")
    row("precision", "logits", "activations", "logits in PyTorch at that precision")
    for precision, dtype in TYPES.items():
        options = {"model": model, "target": "tensorrt", "precision": precision}
        found = export("llada", work / "engine", **options).verification.findings.rows()
        probe = np.load(work / "engine" / PROBE)
        ids = torch.from_numpy(probe["ids"])
        logits = Published(model, dtype).logits(ids[None], ids == MASK, probe["shift"])
        error = distance(logits[:, ids == MASK].float().numpy(), probe["logits"][None])
        row(precision, found["logits"], found["activations"], f"{error.relative_error:.1e}")
    for precision in ("int8", "int4"):
        written = export("llada", work / "engine", model=model, target="cpu", precision=precision)
        found = written.manifest.quantization
        row(precision, f"{found.logit_error:.1e}", on_a_sentence(model, int(precision[3:])), "")
    shutil.rmtree(work)


if __name__ == "__main__":
    main()
