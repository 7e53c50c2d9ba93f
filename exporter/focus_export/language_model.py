"""The language model that an encoder's folder was exported from, fed with embeddings."""

import logging
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from PIL import Image
from torch import Tensor

from focus_calibration.evaluation.answerer import Prompt
from focus_export import greedy
from focus_export.checkpoint import Checkpoint
from focus_export.families import ONNX
from focus_export.opening import source_of
from focus_export.prompts import Prompts, load_processor
from focus_runtime import FocusError, ImageError
from focus_runtime.backends import would_use_bf16
from focus_runtime.folder import Folder
from focus_runtime.manifest import EncoderManifest

log = logging.getLogger(__name__)

WIDEST_IN_FP32 = 2048
CACHE_SHARE = 1 / 3  # of the free memory. Prompts' activations and copies need the rest.


class LanguageModel:
    def __init__(self, folder: Folder[EncoderManifest], model: str | None = None) -> None:
        """`model` is the checkpoint, if it has moved. Its weights load when they are first used."""
        manifest = self._manifest = folder.manifest
        if manifest.family == ONNX:
            raise FocusError("transformers cannot load a language model from an ONNX file.")
        checkpoint = source_of(manifest, model)
        assert isinstance(checkpoint, Checkpoint)
        images = checkpoint.image_processor(manifest.most_tiles, manifest.max_pixels)
        self.prompts = Prompts(load_processor(checkpoint, images))
        self.checkpoint, self._text = checkpoint, checkpoint.config.text_config
        checkpoint.check_is(manifest.source, checkpoint.fingerprint())
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self._dtype: torch.dtype | str = "auto"
        if self.device == "cpu" and would_use_bf16(folder):
            self._dtype = torch.bfloat16
        elif self.device == "cpu" and self._text.hidden_size <= WIDEST_IN_FP32:
            self._dtype = torch.float32
        self._ends_sentence = cache(lambda token: "." in self.prompts.processor.decode([token]))

    @property
    def identity(self) -> object:
        """A hub's revision says what the files hold. A folder's files may change."""
        model, revision = self.checkpoint.model, self.checkpoint.revision
        files = () if revision else sorted(path for path in Path(model).iterdir() if path.is_file())
        stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
        return model, revision, stamps, self.device, self._dtype, transformers.__version__

    @cached_property
    def model(self) -> Any:
        log.info("Loading the language model of %s", self.checkpoint.model)
        model, report = self.checkpoint.pretrained(
            transformers.AutoModelForImageTextToText, dtype=self._dtype, output_loading_info=True
        )
        if report["missing_keys"]:
            raise FocusError(
                f"{self.checkpoint.model} lacks {min(report['missing_keys'])}. Give --model the "
                "whole checkpoint."
            )
        return model.to(self.device).eval()

    def row(self, image: Image.Image, grid: tuple[int, int], prompt: Prompt) -> greedy.Row:
        ids, context = (
            self.prompts.ids(image, grid, prompt.text),
            self._text.max_position_embeddings,
        )
        if len(ids) + prompt.max_tokens > context:
            text = sum(map(len, self.prompts.around(prompt.text)))
            raise (FocusError if text + prompt.max_tokens >= context else ImageError)(
                f"The image and prompt take {len(ids)} tokens and the answer up to "
                f"{prompt.max_tokens}, but the language model holds {context}. Shorten the prompt "
                "or --max-new-tokens."
            )
        return greedy.Row(
            ids, prompt.max_tokens, self._ends_sentence if prompt.one_sentence else None
        )

    def inputs(self, image: Image.Image, grid: tuple[int, int], prompt: Prompt) -> Any:
        """For the whole model, as its processor would give them."""
        ids = torch.tensor([self.row(image, grid, prompt).ids])
        batch = self.prompts.processor.image_processor(images=[image], return_tensors="pt")
        batch.update(input_ids=ids, attention_mask=torch.ones_like(ids))
        batch.pop("num_patches", None)  # which only InternVL's processor reads
        if self._manifest.shapes.any_size:
            batch["mm_token_type_ids"] = (ids == self.checkpoint.config.image_token_id).int()
        return batch.to(self.device)

    def group(
        self, embeddings: Tensor, grid: tuple[int, int], rows: Sequence[greedy.Row]
    ) -> greedy.Group:
        if (wanted := rows[0].ids.count(self.checkpoint.config.image_token_id)) != len(embeddings):
            raise FocusError(
                f"The processor of {self.checkpoint.model} leaves {wanted} places for an image of "
                f"{len(embeddings)} tokens. Check its processor_config.json."
            )
        return greedy.Group(embeddings, rows, grid if self._manifest.shapes.any_size else None)

    def answer(self, groups: Sequence[greedy.Group], most_rows: int) -> list[str]:
        """Greedy answers for every row, group by group."""
        return [
            self.prompts.processor.decode(tokens, skip_special_tokens=True).strip()
            for batch in self._batches(groups, most_rows)
            for tokens in greedy.generate(self.model, batch)
        ]

    def _batches(
        self, groups: Sequence[greedy.Group], most_rows: int
    ) -> Iterator[list[greedy.Group]]:
        """Of even sizes, and no larger than the memory holds."""
        text, rows = self._text, [(group, row) for group in groups for row in group.rows]
        if not rows:
            return
        width = text.hidden_size // text.num_attention_heads * text.num_key_value_heads
        token_bytes = 2 * text.num_hidden_layers * width * self.model.dtype.itemsize
        longest = max(len(row.ids) + row.max_tokens for _, row in rows) + greedy.ROOM
        free = (
            torch.cuda.mem_get_info()[0]
            if self.device == "cuda"
            else psutil.virtual_memory().available
        )
        fitting = min(max(int(CACHE_SHARE * free / (token_bytes * longest)), 1), most_rows)
        size = -(-len(rows) // -(-len(rows) // fitting))
        for start in range(0, len(rows), size):
            parts: dict[int, tuple[greedy.Group, list[greedy.Row]]] = {}
            for group, row in rows[start : start + size]:
                parts.setdefault(id(group), (group, []))[1].append(row)
            yield [
                greedy.Group(group.embeddings, part, group.grid) for group, part in parts.values()
            ]
