"""One shifted step of the source model, stated plainly in PyTorch, a layer at a time."""

import copy
from typing import Any

import numpy as np
import torch

from focus_export.decoders.source import EMBEDDINGS, HEAD, DecoderSource
from focus_export.decoders.tracing import rotary_tables
from focus_passes import rounded_weights
from focus_runtime.decoding.probe import Case

SHIFT_SIZE = 0.25  # of a layer's activations: enough to matter, and not to derail the model
SHAKEN_COPIES, SHAKE = 3, 1e-4


@torch.inference_mode()
def expected_step(
    source: DecoderSource, ids: np.ndarray, bits: int | None = None, shift: np.ndarray | None = None
) -> Case:
    """Every head gets `shift`, or a random one, and the surer half of the masks are committed.

    With `bits`, the matrices are rounded as the graph's are.
    Copies with noise on every product run beside it, to show how far this model magnifies rounding.
    """
    config, model = source.config, source.skeleton().model
    masked = torch.from_numpy(ids == source.mask_id)
    random = torch.Generator().manual_seed(0)
    means: list[torch.Tensor] = []
    shifts: list[torch.Tensor] = []

    def shift_heads(_: Any, inputs: tuple[torch.Tensor]) -> None:
        heads = inputs[0]
        means.append(heads[:, masked].mean(1))
        size = SHIFT_SIZE * heads[0, masked].abs().median()
        drawn = size * torch.randn(config.hidden_size, generator=random)
        shifts.append(drawn if shift is None else torch.tensor(shift[len(shifts)]).flatten())
        heads[:, masked] += shifts[-1]

    def shake(_: Any, __: Any, product: torch.Tensor) -> None:
        product[1:] *= 1 + SHAKE * torch.randn(product[1:].shape, generator=random)

    hidden = (
        source.tensor(EMBEDDINGS)[torch.from_numpy(ids)].float().repeat(1 + SHAKEN_COPIES, 1, 1)
    )
    no_mask, rotary = torch.zeros(1, 1, 1, len(ids)), rotary_tables(source, len(ids))
    for number, empty in enumerate(model.layers):
        layer = _filled(empty, source, f"model.layers.{number}", bits)
        layer.self_attn.o_proj.register_forward_pre_hook(shift_heads)
        for linear in (m for m in layer.modules() if isinstance(m, torch.nn.Linear)):
            linear.register_forward_hook(shake)
        hidden = layer(hidden, attention_mask=no_mask, position_embeddings=rotary)
        del layer
    hidden = _filled(model.norm, source, "model.norm", bits)(hidden)[:, masked]
    logits = torch.cat([hidden @ _weight(block, bits).T for block in source.blocks(HEAD)], -1)

    table = torch.stack(shifts).unflatten(1, (config.num_attention_heads, -1))
    case = {"ids": ids, "shift": table.numpy(), "next_ids": _commit(ids, logits[0], source.mask_id)}
    for name, results in (("logits", logits), ("activations", torch.stack(means, 1))):
        error = (results[1:] - results[0]).norm() / SHAKEN_COPIES**0.5 / results[0].norm()
        case |= {name: results[0].numpy(), f"{name}_gain": (error / SHAKE).numpy()}
    return case


def _commit(ids: np.ndarray, logits: torch.Tensor, mask_id: int) -> np.ndarray:
    probabilities = logits.double().softmax(-1)
    probabilities[:, mask_id] = 0
    confidence, tokens = probabilities.max(-1)
    surest = confidence.argsort(descending=True, stable=True)[: len(tokens) // 2].numpy()
    next_ids = ids.copy()
    next_ids[np.flatnonzero(ids == mask_id)[surest]] = tokens.numpy()[surest]
    return next_ids


def _weight(stored: torch.Tensor, bits: int | None) -> torch.Tensor:
    if bits and stored.ndim == 2:
        return torch.from_numpy(rounded_weights(stored.float().numpy(), bits))
    return stored.float()


def _filled(empty: Any, source: DecoderSource, prefix: str, bits: int | None) -> Any:
    module = copy.deepcopy(empty)
    weights = {
        name: _weight(source.tensor(f"{prefix}.{name}"), bits) for name in module.state_dict()
    }
    module.load_state_dict(weights, assign=True)
    return module
