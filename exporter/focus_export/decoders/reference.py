"""One shifted step of the source model, stated plainly in PyTorch, a layer at a time."""

import copy
from typing import Any

import numpy as np
import torch

from focus_export.decoders.source import EMBEDDINGS, HEAD, DecoderSource
from focus_export.decoders.tracing import rotary_tables
from focus_runtime.decoding.probe import Case

SHIFT_SIZE = 0.25  # of a layer's activations: enough to matter, and not to derail the model


@torch.inference_mode()
def expected_step(source: DecoderSource, ids: np.ndarray) -> Case:
    """Every head gets a random shift, and the surer half of the masks are committed."""
    config, model = source.config, source.skeleton().model
    masked = torch.from_numpy(ids == source.mask_id)
    random = torch.Generator().manual_seed(0)
    activations, shifts = [], []

    def shift_heads(_: Any, inputs: tuple[torch.Tensor]) -> None:
        heads = inputs[0][0]
        activations.append(heads[masked].mean(0))
        size = SHIFT_SIZE * heads[masked].abs().median()
        shifts.append(size * torch.randn(config.hidden_size, generator=random))
        heads[masked] += shifts[-1]

    hidden = source.tensor(EMBEDDINGS)[torch.from_numpy(ids)].float()[None]
    no_mask, rotary = torch.zeros(1, 1, 1, len(ids)), rotary_tables(source, len(ids))
    for number, empty in enumerate(model.layers):
        layer = _filled(empty, source, f"model.layers.{number}")
        layer.self_attn.o_proj.register_forward_pre_hook(shift_heads)
        hidden = layer(hidden, attention_mask=no_mask, position_embeddings=rotary)
        del layer
    hidden = _filled(model.norm, source, "model.norm")(hidden)[0, masked]
    logits = torch.cat([hidden @ block.float().T for block in source.blocks(HEAD)], -1)

    probabilities = logits.double().softmax(-1)
    probabilities[:, source.mask_id] = 0
    confidence, tokens = probabilities.max(-1)
    surest = confidence.argsort(descending=True, stable=True)[: len(tokens) // 2].numpy()
    next_ids = ids.copy()
    next_ids[np.flatnonzero(masked)[surest]] = tokens.numpy()[surest]
    return {
        "ids": ids,
        "shift": torch.stack(shifts)
        .reshape(-1, config.num_attention_heads, config.head_dim)
        .numpy(),
        "logits": logits.numpy(),
        "activations": torch.stack(activations).numpy(),
        "next_ids": next_ids,
    }


def _filled(empty: Any, source: DecoderSource, prefix: str) -> Any:
    module = copy.deepcopy(empty)
    weights = {name: source.tensor(f"{prefix}.{name}").float() for name in module.state_dict()}
    module.load_state_dict(weights, assign=True)
    return module
