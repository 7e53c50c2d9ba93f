"""Greedy decoding for many questions at once, with the tokens of transformers' `generate`.

It reads an image once for all its questions, never copies the cache to add a token, and drops
answers from the batch as they end.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.cache_utils import Cache, DynamicLayer

ROOM = 64  # tokens by which the cache grows
IDLE = 8  # rows are dropped once one in so many has ended, as dropping copies the cache


@dataclass(frozen=True)
class Row:
    ids: list[int]
    max_tokens: int
    is_last: Callable[[int], bool] | None = None  # beside the model's own end tokens


@dataclass(frozen=True)
class Group:
    """Prompts whose image tokens stand for the same embeddings."""

    embeddings: Tensor
    rows: Sequence[Row]
    grid: tuple[int, int] | None  # of patches, for a model that gives each a row and a column


class _Layer(DynamicLayer):
    """`keys` and `values` are views of a buffer that has room for more."""

    _buffer: Tensor | None = None  # [2, rows, heads, tokens, head size]

    def update(
        self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        start, (rows, heads, added, size) = self.get_seq_length(), key_states.shape
        if self._buffer is None or self._buffer.shape[3] < start + added:
            earlier, self._buffer = (
                self._buffer,
                key_states.new_empty(2, rows, heads, start + added + ROOM, size),
            )
            if earlier is not None:
                self._buffer[..., :start, :] = earlier[..., :start, :]
        keys, values = self.keys, self.values = self._buffer[..., : start + added, :]
        keys[:, :, start:], values[:, :, start:] = key_states, value_states
        return keys, values

    def batch_select_indices(self, indices: Tensor) -> None:
        assert self._buffer is not None
        self._buffer = self._buffer.index_select(1, indices)
        self.keys, self.values = self._buffer[..., : self.get_seq_length(), :]


class _Batch:
    def __init__(self, model: Any) -> None:
        self._text, self._cache = model.get_decoder(), Cache(layer_class_to_replicate=_Layer)
        self._mask: Tensor | None = None

    def read(
        self, embeddings: Sequence[Tensor], positions: Sequence[Tensor], spare: int = 0
    ) -> Tensor:
        """Each row's `[tokens, width]` and `[tokens, planes]`. Returns its last hidden state."""
        mask = _padded([x.new_ones(len(x), dtype=torch.bool) for x in embeddings], spare)
        self._mask = mask if self._mask is None else torch.cat([self._mask, mask], dim=1)
        states = self._text(
            inputs_embeds=_padded(embeddings, spare),
            position_ids=_padded(positions, spare).permute(2, 0, 1).squeeze(0),
            attention_mask=self._mask,
            cache=self._cache,
            use_cache=True,
        )
        last: Tensor = states.last_hidden_state[:, -1]
        return last

    def select(self, rows: Tensor) -> None:
        assert self._mask is not None
        self._cache.batch_select_indices(rows)
        self._mask = self._mask[rows]


@torch.inference_mode()
def generate(model: Any, groups: Sequence[Group]) -> list[list[int]]:
    """The new tokens of every row, group by group."""
    rows = [row for group in groups for row in group.rows]
    longest = max(len(row.ids) for row in rows)
    # Padded with a token that the row has anyway, so that a repetition penalty is not changed.
    ids = torch.tensor(
        [row.ids[:1] * (longest - len(row.ids)) + row.ids for row in rows], device=model.device
    )

    def decode(
        model: Any, input_ids: Tensor, logits_processor: Any, generation_config: Any, **_: Any
    ) -> list[list[int]]:
        given = generation_config.eos_token_id
        ends = set(given) if isinstance(given, list) else {given}
        return _decode(model, groups, input_ids, logits_processor, ends)

    # transformers turns the checkpoint's generation config into logits processors.
    tokens: list[list[int]] = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        num_beams=1,
        max_new_tokens=max(row.max_tokens for row in rows),
        custom_generate=decode,
    )
    return tokens


def _decode(
    model: Any, groups: Sequence[Group], ids: Tensor, adjust: Any, ends: set[int]
) -> list[list[int]]:
    rows, batch = [row for group in groups for row in group.rows], _Batch(model)
    hidden, positions = _read_prompts(model, batch, groups)
    answers: list[list[int]] = [[] for _ in rows]
    present, going = list(range(len(rows))), set(range(len(rows)))
    while True:
        tokens = adjust(ids, model.get_output_embeddings()(hidden).float()).argmax(
            dim=1, keepdim=True
        )
        for number, token in zip(present, tokens[:, 0].tolist(), strict=True):
            if number in going:
                row, answer = rows[number], answers[number]
                answer.append(token)
                if (
                    token in ends
                    or len(answer) == row.max_tokens
                    or (row.is_last and row.is_last(token))
                ):
                    going.remove(number)
        if not going:
            return answers
        ids, positions = torch.cat([ids, tokens], dim=1), positions + 1
        if IDLE * (len(present) - len(going)) >= len(present):
            kept = ids.new_tensor([n for n, number in enumerate(present) if number in going])
            batch.select(kept)
            present, ids, positions = sorted(going), ids[kept], positions[kept]
        hidden = batch.read(list(model.get_input_embeddings()(ids[:, -1:])), list(positions))


def _read_prompts(model: Any, batch: _Batch, groups: Sequence[Group]) -> tuple[Tensor, Tensor]:
    """What a group's rows start with is read once. Returns the last states and positions."""
    shared, rests, owners = [], [], []
    for number, group in enumerate(groups):
        columns = zip(*(row.ids[:-1] for row in group.rows), strict=False)
        common = len(list(takewhile(lambda tokens: len(set(tokens)) == 1, columns)))
        for n, row in enumerate(group.rows):
            embeddings, positions = _embed(model, group, row)
            shared += [(embeddings[:common], positions[:common])] * (n == 0)
            rests.append((embeddings[common:].clone(), positions[common:]))
            owners.append(number)
    texts, places = zip(*shared, strict=True)
    batch.read(texts, places)
    if len(owners) > len(groups):
        batch.select(torch.tensor(owners, device=model.device))
    # With no padding at all, transformers takes a path on which a CPU's attention is 4x slower.
    texts, places = zip(*rests, strict=True)
    return batch.read(texts, places, spare=1), torch.stack([x[-1:] for _, x in rests])


def _embed(model: Any, group: Group, row: Row) -> tuple[Tensor, Tensor]:
    ids = torch.tensor(row.ids, device=model.device)
    embeddings, places = model.get_input_embeddings()(ids), ids == model.config.image_token_id
    embeddings[places] = group.embeddings.to(embeddings)
    if group.grid is None:
        return embeddings, torch.arange(len(ids), device=ids.device)[:, None]
    grid = ids.new_tensor([[1, *group.grid]])
    positions, _ = model.base_model.get_rope_index(
        ids[None], places[None].int(), image_grid_thw=grid
    )
    return embeddings, positions[:, 0].T


def _padded(rows: Sequence[Tensor], spare: int) -> Tensor:
    blank = rows[0].new_zeros(max(map(len, rows)) + spare, *rows[0].shape[1:])
    return pad_sequence([*rows, blank], batch_first=True, padding_side="left")[:-1]
