"""A checkpoint, from a folder or the hub. Only the shards that hold the exported parts are read."""

import copy
import hashlib
import json
import logging
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from safetensors import SafetensorError, safe_open
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoConfig, AutoImageProcessor
from transformers import logging as transformers_logging

from focus_export.families import DEFAULT_MODELS, get_family
from focus_export.families.base import Family
from focus_runtime import FocusError
from focus_runtime.manifest import Manifest, Source

log = logging.getLogger(__name__)

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


class Checkpoint:
    def __init__(self, family: Family, model: str, revision: str | None = None) -> None:
        self.family = family
        folder = Path(model).expanduser()
        self._is_local = folder.is_dir()
        if not self._is_local and (folder.exists() or model.startswith(("/", ".", "~"))):
            raise FocusError(
                f"{model} is not a folder. Give --model a checkpoint folder or hub id."
            )
        self.model = str(folder.resolve()) if self._is_local else model
        self.revision = None if self._is_local else revision
        config_file = self._required("config.json")
        if not self._is_local:
            self.revision = config_file.parent.name  # the commit, so that every file is of one
        self._check_family(self._json(config_file).get("model_type"))
        self.config = self.pretrained(AutoConfig)

    @classmethod
    def of(cls, manifest: Manifest, model: str | None) -> "Checkpoint":
        """The checkpoint that a folder was exported from, or `model` if it has moved."""
        source = manifest.source
        revision = source.revision if model in (None, source.model) else None
        return cls(get_family(manifest.family), model or source.model, revision)

    def pretrained(self, loader: Any, **options: Any) -> Any:
        with self._loading(self.model):
            return loader.from_pretrained(
                self.model, revision=self.revision, trust_remote_code=False, **options
            )

    def image_processor(self, max_tiles: int | None) -> Any:
        """transformers' Pillow processor for this checkpoint."""
        combined = self.file("processor_config.json")
        if self.file("preprocessor_config.json") or (
            combined and "image_processor" in self._json(combined)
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
        tensors = dict(self._tensors())
        source = Source(self.model, self.revision, _fingerprint(tensors))
        model_class: Any = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
        with self._loading(self.model), _without_load_report():
            model, report = model_class.from_pretrained(
                None,
                config=config,
                state_dict=tensors,
                dtype=torch.float32,
                attn_implementation="sdpa",
                ignore_mismatched_sizes=True,  # so that they are reported below, by name
                output_loading_info=True,
            )
        faults = {
            "lacks": report["missing_keys"],
            "has no place for": report["unexpected_keys"],
            "has the wrong shape for": [name for name, *_ in report["mismatched_keys"]],
        }
        for fault, names in faults.items():
            if names := sorted(filter(self._is_exported, names)):
                raise FocusError(
                    f"{self.model} {fault} {names[0]} ({len(names)} such tensors). Its weights "
                    "and its config.json do not belong together."
                )
        return model.model.eval().requires_grad_(False), source

    def fingerprint(self) -> str:
        return _fingerprint(dict(self._tensors()))

    def check_is(self, source: Source, fingerprint: str) -> None:
        if fingerprint != source.fingerprint:
            raise FocusError(
                f"The vision weights in {self.model} are not those that this folder was exported "
                "from. Give --model the original checkpoint, or export again."
            )

    def file(self, name: str) -> Path | None:
        if self._is_local:
            path = Path(self.model, name)
            return path if path.is_file() else None
        # The cache also records which files a commit lacks, so a second export needs no network.
        cached = (
            try_to_load_from_cache(self.model, name, revision=self.revision)
            if self.revision
            else None
        )
        if cached is not None:
            return Path(cached) if isinstance(cached, str) else None
        try:
            return Path(hf_hub_download(self.model, name, revision=self.revision))
        except hub_errors.GatedRepoError as error:
            raise FocusError(
                f"{self.model} is gated. Accept its terms on the hub, then run `hf auth login`."
            ) from error
        except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
            raise FocusError(
                f"{self.model} is neither a folder nor a model on the hub. Check the spelling, or "
                "run `hf auth login` if it is private."
            ) from error
        except hub_errors.LocalEntryNotFoundError as error:
            raise FocusError(
                f"Cannot download {name} of {self.model} from the hub. Check the name and the "
                "network, or give --model a folder."
            ) from error
        except hub_errors.EntryNotFoundError:
            return None

    def _required(self, name: str) -> Path:
        if path := self.file(name):
            return path
        raise FocusError(f"{self.model} has no {name}. Give --model a complete checkpoint.")

    def _check_family(self, model_type: str | None) -> None:
        if model_type in self.family.model_types:
            return
        fitting = [name for name in DEFAULT_MODELS if model_type in get_family(name).model_types]
        remedy = f"Run `focus-export {fitting[0]}`." if fitting else "No family reads that type."
        raise FocusError(
            f"{self.model} has model_type {model_type!r}, not {self.family.name}'s. {remedy}"
        )

    def _is_exported(self, name: str) -> bool:
        return name.removeprefix("model.").split(".")[0] in self.family.parts

    def _shards(self) -> list[Path]:
        for name in WEIGHT_FILES:
            if whole := self.file(name):
                return [whole]
            if index := self.file(f"{name}.index.json"):
                places = self._json(index).get("weight_map", {})
                needed = {shard for tensor, shard in places.items() if self._is_exported(tensor)}
                return [self._required(shard) for shard in sorted(needed)]
        raise FocusError(f"{self.model} has no {WEIGHT_FILES[0]}, whole or in shards.")

    def _tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Files are mapped, so the language model's part of a shared shard is never read."""
        for shard in self._shards():
            with self._loading(shard):
                if shard.suffix == ".safetensors":
                    with safe_open(shard, "pt") as file:
                        names = filter(self._is_exported, file.keys())
                        yield from ((name, file.get_tensor(name)) for name in names)
                else:
                    tensors = torch.load(shard, map_location="cpu", weights_only=True, mmap=True)
                    yield from (item for item in tensors.items() if self._is_exported(item[0]))

    def _json(self, path: Path) -> dict[str, Any]:
        with self._loading(path):
            return dict(json.loads(path.read_bytes()))

    @contextmanager
    def _loading(self, what: str | Path) -> Iterator[None]:
        damage = (OSError, ValueError, TypeError, RuntimeError, SafetensorError, pickle.PickleError)
        try:
            yield
        except (*damage, hub_errors.StrictDataclassError) as error:
            raise FocusError(f"Cannot load {what}: {error}") from error


@contextmanager
def _without_load_report() -> Iterator[None]:
    """transformers would warn of the language model that is left out on purpose."""
    level = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(level)


def _fingerprint(tensors: dict[str, torch.Tensor]) -> str:
    """Of the values alone, as transformers saves one checkpoint under different names and types."""
    digests = sorted(
        hashlib.sha256(tensor.float().contiguous().numpy().data).digest()
        for tensor in tensors.values()
        if tensor.is_floating_point()
    )
    return hashlib.sha256(b"".join(digests)).hexdigest()
