"""A LLaDA checkpoint, which is Llama under other tensor names, read a block at a time."""

import hashlib
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import msgspec
import onnx_ir as ir
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from focus_export.repository import Repository, loading
from focus_passes import Streamed
from focus_runtime import FocusError
from focus_runtime.manifest import Positive, Source

BLOCK_VALUES = 1 << 24
HEAD = "lm_head.weight"
EMBEDDINGS = "model.embed_tokens.weight"
RENAMED = {
    "model.embed_tokens": "wte",
    "model.norm": "ln_f",
    "lm_head": "ff_out",
    "model.layers": "blocks",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ff_norm",
    "self_attn.o_proj": "attn_out",
    "self_attn.": "",
    "mlp.gate_proj": "ff_proj",
    "mlp.up_proj": "up_proj",
    "mlp.down_proj": "ff_out",
}
# LLaDA's code can build other networks too. With these settings it builds Llama.
AS_LLAMA = {
    "block_type": "llama",
    "activation_type": "silu",
    "layer_norm_type": "rms",
    "rope": True,
    **dict.fromkeys(("alibi", "attention_layer_norm", "clip_qkv", "input_emb_norm"), False),
    **dict.fromkeys(("multi_query_attention", "scale_logits", "weight_tying"), False),
}
TYPES = {
    torch.bfloat16: ir.DataType.BFLOAT16,
    torch.float16: ir.DataType.FLOAT16,
    torch.float32: ir.DataType.FLOAT,
}

TokenId = Annotated[int, msgspec.Meta(ge=0)]


class _Config(msgspec.Struct):
    d_model: Positive
    n_layers: Positive
    n_heads: Positive
    vocab_size: Positive
    embedding_size: Positive | None = None
    n_kv_heads: Positive | None = None
    mlp_hidden_size: Positive | None = None
    mlp_ratio: Positive = 4
    rope_theta: float = 10000.0
    rms_norm_eps: float = 1e-5
    max_sequence_length: Positive = 4096
    mask_token_id: TokenId = 126336
    eos_token_id: TokenId = 126081


def published_name(name: str) -> str:
    """The checkpoint's name for one of Llama's tensors."""
    pattern = "|".join(map(re.escape, RENAMED))
    return "model.transformer." + re.sub(pattern, lambda found: RENAMED[found[0]], name)


class DecoderSource(Repository):
    """Tensors are asked for by Llama's names. None is downloaded until one is."""

    def __init__(self, family: str, model: str, revision: str | None = None) -> None:
        super().__init__(model, revision)
        self.check_family(family)
        try:
            given = msgspec.convert(self.settings, _Config)
        except msgspec.ValidationError as error:
            raise FocusError(f"Cannot load the config.json of {self.model}: {error}.") from error
        for key, value in (AS_LLAMA | {"n_kv_heads": given.n_heads}).items():
            if self.settings.get(key) not in (None, value):
                raise FocusError(
                    f"{self.model} sets {key} to {self.settings[key]}. Only LLaDA's published "
                    f"architecture is read, where it is {value}."
                )
        self.mask_id, self.end_id = given.mask_token_id, given.eos_token_id
        self.context = given.max_sequence_length
        with loading(self.model):
            self.config: Any = LlamaConfig(
                vocab_size=given.embedding_size or given.vocab_size,
                hidden_size=given.d_model,
                intermediate_size=given.mlp_hidden_size or given.mlp_ratio * given.d_model,
                num_hidden_layers=given.n_layers,
                num_attention_heads=given.n_heads,
                rms_norm_eps=given.rms_norm_eps,
                rope_parameters={"rope_type": "default", "rope_theta": given.rope_theta},
            )
        self.config._attn_implementation = "sdpa"
        self.check_ids([self.mask_id, self.end_id], "Check its config.json.")

    def check_ids(self, ids: list[int], remedy: str) -> None:
        if max(ids) >= self.config.vocab_size:
            raise FocusError(
                f"{self.model} has {self.config.vocab_size} tokens, and id {max(ids)} is needed. "
                f"{remedy}"
            )

    def skeleton(self) -> LlamaForCausalLM:
        """The model with no weights."""
        with torch.device("meta"):
            return LlamaForCausalLM(self.config).eval().requires_grad_(False)  # type: ignore[no-any-return]

    @cached_property
    def _shard_of(self) -> dict[str, Path]:
        shards, shapes = {}, {}
        for shard in self.shards(lambda _: True):
            for name, tensor in self.mapped(shard).items():
                if tensor.dtype not in TYPES:
                    raise FocusError(
                        f"{name} of {self.model} is {tensor.dtype}. Give --model a checkpoint that "
                        "is not quantized."
                    )
                shards[name], shapes[name] = shard, tensor.shape
        wanted = self.skeleton().state_dict()
        self.check_shapes(shapes, {published_name(name): t.shape for name, t in wanted.items()})
        return {name: shards[published_name(name)] for name in wanted}

    def tensor(self, name: str) -> torch.Tensor:
        """Mapped afresh, so what is read of it leaves memory with it."""
        return self.mapped(self._shard_of[name])[published_name(name)]

    def blocks(self, name: str, rows: slice = slice(None)) -> Iterator[torch.Tensor]:
        count, *rest = self.tensor(name)[rows].shape
        step = max(BLOCK_VALUES // (rest[0] if rest else 1), 1)
        for start in range(0, count, step):
            yield self.tensor(name)[rows][start : start + step].contiguous()

    def streamed(self, name: str, rows: slice = slice(None)) -> Streamed:
        tensor = self.tensor(name)[rows]
        stored = TYPES[tensor.dtype]
        return Streamed(
            lambda: (
                b.view(torch.uint8).numpy().view(stored.numpy()) for b in self.blocks(name, rows)
            ),
            tensor.shape,
            stored=stored,
            dtype=ir.DataType.FLOAT,
        )

    @cached_property
    def source(self) -> Source:
        """The fingerprint is of the values in bf16, so that a widened copy has the same one."""

        def digest(name: str) -> bytes:
            sha256 = hashlib.sha256()
            for block in self.blocks(name):
                sha256.update(block.bfloat16().view(torch.uint8).numpy().data)
            return sha256.digest()

        with ThreadPoolExecutor(4) as pool:
            digests = b"".join(pool.map(digest, sorted(self._shard_of)))
        return Source(self.model, self.revision, hashlib.sha256(digests).hexdigest())
