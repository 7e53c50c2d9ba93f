"""An encoder's checkpoint. Only the shards that hold the exported parts are read."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from transformers import logging as transformers_logging

from focus_export import reference
from focus_export.families.base import Family
from focus_export.families.preparation import Inputs
from focus_export.repository import Repository, fingerprint, loading
from focus_export.sources import EncoderSource, Loaded
from focus_export.tracing import trace
from focus_runtime import FocusError
from focus_runtime.manifest import Recipe, Source
from focus_runtime.masking import Masking


@dataclass
class TorchEncoder(Loaded):
    family: Family
    model: Any  # transformers' base model, around an empty language model
    source: Source

    def trace(self) -> ir.Model:
        return trace(self.family, self.model)

    def stock(self, inputs: Inputs) -> torch.Tensor:
        return reference.encode_stock(self.family, self.model, inputs)

    def masked(self, inputs: Inputs, recipe: Recipe, masking: Masking) -> reference.Masked:
        return reference.encode_masked(self.family, self.model, inputs, recipe, masking)


class Checkpoint(Repository, EncoderSource):
    OPTIONS = frozenset({"vision_tower"})

    def __init__(
        self,
        family: Family,
        model: str,
        revision: str | None = None,
        vision_tower: str | None = None,
    ) -> None:
        super().__init__(model, revision)
        self.check_family(family.name)
        self.name, self.family, self.preparation = family.name, family, family
        self.layout = family.layout(self, vision_tower)
        if vision_tower and not self.layout.tower:
            raise FocusError(f"{self.model} holds its own vision tower. Leave out --vision-tower.")
        self.config = self.layout.config
        self.geometry = family.geometry(self.config)
        tower = self.layout.tower
        self._options = {"vision_tower": tower.model} if vision_tower and tower else {}

    def own_processor(self) -> Any:
        return self.layout.image_processor()

    def load(self) -> TorchEncoder:
        config = copy.deepcopy(self.config)
        config.text_config.num_hidden_layers, config.text_config.vocab_size = 0, 1
        for token in ("pad", "bos", "eos"):
            setattr(config.text_config, f"{token}_token_id", None)
        tensors = self.layout.tensors()
        source = Source(self.model, self.revision, fingerprint(tensors), self._options)
        with loading(self.model), _without_load_report():
            model, report = self.layout.model_class().from_pretrained(
                None,
                config=config,
                state_dict=tensors,
                dtype=torch.float32,
                attn_implementation="sdpa",
                ignore_mismatched_sizes=True,  # so that they are reported below, by name
                output_loading_info=True,
            )
        misshapen = [name for name, *_ in report["mismatched_keys"]]
        faults = report["missing_keys"], report["unexpected_keys"], misshapen
        self.check_tensors(*(filter(self.family.exports, names) for names in faults))
        return TorchEncoder(self.family, model.model.eval().requires_grad_(False), source)

    def fingerprint(self) -> str:
        return fingerprint(self.layout.tensors())


@contextmanager
def _without_load_report() -> Iterator[None]:
    """transformers would warn of the language model that is left out on purpose."""
    level = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(level)
