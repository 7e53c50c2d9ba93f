"""An encoder's checkpoint. Only the shards that hold the exported parts are read."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoConfig, AutoImageProcessor
from transformers import logging as transformers_logging

from focus_export.families import get_family
from focus_export.families.base import Family
from focus_export.repository import Repository, fingerprint, located
from focus_runtime.manifest import EncoderManifest, Source

log = logging.getLogger(__name__)


class Checkpoint(Repository):
    def __init__(self, family: Family, model: str, revision: str | None = None) -> None:
        super().__init__(model, revision)
        self.family = family
        self.check_family(family.name)
        self.config = self.pretrained(AutoConfig)

    @classmethod
    def of(cls, manifest: EncoderManifest, model: str | None) -> "Checkpoint":
        """The checkpoint that a folder was exported from, or `model` if it has moved."""
        return cls(get_family(manifest.family), *located(manifest.source, model))

    def image_processor(self, max_tiles: int | None) -> Any:
        """transformers' Pillow processor for this checkpoint."""
        combined = self.file("processor_config.json")
        if self.file("preprocessor_config.json") or (
            combined and "image_processor" in self.json(combined)
        ):
            processor = self.pretrained(AutoImageProcessor, backend="pil")
        else:
            log.warning("%s has no image processor, so the family's usual one is used.", self.model)
            processor = self.family.default_processor(self.config)
        if max_tiles is not None:
            self.family.limit_tiles(processor, max_tiles)
        return processor

    def load_encoder(self) -> tuple[Any, Source]:
        """transformers' base model in fp32, around an empty language model."""
        config = copy.deepcopy(self.config)
        config.text_config.num_hidden_layers, config.text_config.vocab_size = 0, 1
        for token in ("pad", "bos", "eos"):
            setattr(config.text_config, f"{token}_token_id", None)
        tensors = self.tensors(self._is_exported)
        source = Source(self.model, self.revision, fingerprint(tensors))
        model_class: Any = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
        with self.loading(self.model), _without_load_report():
            model, report = model_class.from_pretrained(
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
        self.check_tensors(*(filter(self._is_exported, names) for names in faults))
        return model.model.eval().requires_grad_(False), source

    def fingerprint(self) -> str:
        return fingerprint(self.tensors(self._is_exported))

    def _is_exported(self, name: str) -> bool:
        return name.removeprefix("model.").split(".")[0] in self.family.parts


@contextmanager
def _without_load_report() -> Iterator[None]:
    """transformers would warn of the language model that is left out on purpose."""
    level = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(level)
