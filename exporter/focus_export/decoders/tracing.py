"""Trace a decoder without its weights, bind them as streams, and run the passes in order."""

import onnx_ir as ir
import torch
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

import focus_passes as passes
from focus_export.decoders.source import HEAD, DecoderSource
from focus_export.tracing import to_onnx
from focus_passes.editing import HIDDEN

HEAD_ROWS = 16384  # the LM head is cut into parts, so that none has to be widened whole


def rotary_tables(source: DecoderSource, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Tables, as half precision cannot hold the angles that they come from."""
    cos, sin = LlamaRotaryEmbedding(source.config)(torch.zeros(1), torch.arange(length)[None])
    return cos, sin


class Bidirectional(torch.nn.Module):
    """Llama with no causal mask."""

    def __init__(self, source: DecoderSource, max_length: int) -> None:
        super().__init__()
        config = source.config
        self.model = source.skeleton().model
        with torch.device("meta"):
            parts = torch.empty(config.vocab_size, config.hidden_size).split(HEAD_ROWS)
            self.head = torch.nn.ParameterList([part.clone() for part in parts])
            self.cos = torch.nn.Buffer(torch.empty(max_length, config.head_dim))
            self.sin = torch.nn.Buffer(torch.empty_like(self.cos))

    def forward(
        self, ids: torch.Tensor, present: torch.Tensor, positions: torch.Tensor
    ) -> torch.Tensor:
        bias = torch.where(present, 0.0, HIDDEN).unsqueeze(1).unsqueeze(1)
        rotary = [torch.nn.functional.embedding(positions, table) for table in (self.cos, self.sin)]
        hidden = self.model.embed_tokens(ids)
        for layer in self.model.layers:
            hidden = layer(hidden, attention_mask=bias, position_embeddings=rotary)
        hidden = self.model.norm(hidden)
        return torch.cat([torch.nn.functional.linear(hidden, part) for part in self.head], -1)


def trace(source: DecoderSource, max_length: int) -> ir.Model:
    """`ids`, `present`, `positions` -> `logits`, in fp32."""
    examples = {
        "ids": torch.zeros(3, 2, dtype=torch.int32, device="meta"),
        "present": torch.ones(3, 2, dtype=torch.bool, device="meta"),
        "positions": torch.zeros(3, 2, dtype=torch.int32, device="meta"),
    }
    axes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}
    model = to_onnx(Bidirectional(source, max_length), examples, ["logits"], axes)
    tables = dict(zip(("cos", "sin"), rotary_tables(source, max_length), strict=True))
    for name, weight in model.graph.initializers.items():
        if name in tables:
            weight.const_value = ir.tensor(tables[name][0].numpy())
        elif name.startswith("head."):
            start = HEAD_ROWS * int(name.removeprefix("head."))
            weight.const_value = source.streamed(HEAD, slice(start, start + HEAD_ROWS))
        else:
            weight.const_value = source.streamed(name)
    passes.simplify(model)
    return model


def make_step(model: ir.Model, mask_id: int) -> None:
    """Turn a traced decoder into the fp32 graph of one step."""
    passes.add_shift_input(model, mask_id)
    passes.prune_rows(model)
    passes.tap_activations(model)
    passes.add_guidance(model, mask_id)
    passes.add_prompt_cache(model)
    passes.lower_opset(model)
