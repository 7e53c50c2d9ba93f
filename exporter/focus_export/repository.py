"""A model's files, in a folder or on the hub. Each is downloaded when it is first asked for."""

import hashlib
import json
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from safetensors.torch import load_file

from focus_export import hub
from focus_export.families import DEFAULT_MODELS, model_types
from focus_runtime import FocusError
from focus_runtime.manifest import Source

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


class Repository:
    """`option` is the one that names it, for the messages."""

    def __init__(
        self,
        model: str,
        revision: str | None = None,
        *,
        config: str = "config.json",
        option: str = "--model",
    ) -> None:
        self._option, self._config = option, config
        folder = Path(model).expanduser()
        self._is_local = folder.is_dir()
        if not self._is_local and (folder.exists() or model.startswith(("/", ".", "~"))):
            raise FocusError(
                f"{model} is not a folder. Give {option} a checkpoint folder or hub id."
            )
        self.model = str(folder.resolve()) if self._is_local else model
        self.revision = None if self._is_local else revision
        config_file = self.required(config)
        if not self._is_local:  # the commit, so that every file is of one
            self.revision = config_file.parents[config.count("/")].name
        self.settings = self.json(config_file)

    def check_family(self, family: str) -> None:
        model_type = self.settings.get("model_type")
        if model_type in model_types(family):
            return
        fitting = [name for name in DEFAULT_MODELS if model_type in model_types(name)]
        commands = " or ".join(f"`focus-export {name}`" for name in fitting)
        remedy = f"Run {commands}." if fitting else "No family reads that type."
        raise FocusError(f"{self.model} has model_type {model_type!r}, not {family}'s. {remedy}")

    def check_is(self, source: Source, fingerprint: str) -> None:
        check_same(source, fingerprint, self.model, self._option)

    def pretrained(self, loader: Any, **options: Any) -> Any:
        outage = None
        if not self._is_local:
            try:
                hub.ask(self.model, self._config, self.revision)
            except Exception as error:
                # Even with every file cached, transformers asks the hub, and with no timeout.
                outage, options["local_files_only"] = error, True
        try:
            with hub.downloading():
                return loader.from_pretrained(
                    self.model, revision=self.revision, trust_remote_code=False, **options
                )
        except Exception as error:  # the readers raise many kinds, and tokenizers a bare one
            fault = (
                None if self._is_local else hub.fault(outage or error, self._option, self.revision)
            )
            if fault and outage and not isinstance(error, OSError):  # it may be no file's absence
                fault = f"{error}\nIf a file is missing: {fault}"
            raise FocusError(f"Cannot load {self.model}: {fault or error}") from error

    def file(self, name: str) -> Path | None:
        if self._is_local:
            path = Path(self.model, name)
            return path if path.is_file() else None
        cached = None
        try:
            # The cache also records what a commit lacks, so a second export needs no network.
            cached = try_to_load_from_cache(self.model, name, revision=self.revision)
            if cached is not None and self.revision:
                return Path(cached) if isinstance(cached, str) else None
            hub.ask(self.model, name, self.revision)
            with hub.downloading():
                return Path(hf_hub_download(self.model, name, revision=self.revision))
        except hub_errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:  # Xet, which serves the shards, has no kinds of its own
            if isinstance(cached, str):  # of the newest commit that was seen
                return Path(cached)
            fault = hub.fault(error, self._option, self.revision)
            fault = fault or f"{error}. Check the network, and run this again."
            raise FocusError(f"Cannot download {name} of {self.model}: {fault}") from error

    def has_image_processor(self) -> bool:
        if self.file("preprocessor_config.json"):
            return True
        combined = self.file("processor_config.json")
        return combined is not None and "image_processor" in self.json(combined)

    def required(self, name: str) -> Path:
        if path := self.file(name):
            return path
        raise FocusError(f"{self.model} has no {name}. Give {self._option} a complete checkpoint.")

    def shards(
        self, wanted: Callable[[str], bool], names: Sequence[str] = WEIGHT_FILES
    ) -> list[Path]:
        """The files that hold the wanted tensors."""
        for name in names:
            if whole := self.file(name):
                return [whole]
            if index := self.file(f"{name}.index.json"):
                places = self.json(index).get("weight_map", {})
                needed = {shard for tensor, shard in places.items() if wanted(tensor)}
                return [self.required(Path(name).with_name(s).as_posix()) for s in sorted(needed)]
        raise FocusError(f"{self.model} has no {names[0]}, whole or in shards.")

    def mapped(self, shard: Path) -> dict[str, torch.Tensor]:
        """Only what is used is read, and it leaves memory with the last of these tensors."""
        with loading(shard):
            if shard.suffix == ".safetensors":
                return load_file(shard)
            mappable = zipfile.is_zipfile(shard)  # as torch has saved them since 1.6
            return dict(torch.load(shard, map_location="cpu", weights_only=True, mmap=mappable))

    def tensors(
        self, wanted: Callable[[str], bool], names: Sequence[str] = WEIGHT_FILES
    ) -> dict[str, torch.Tensor]:
        return {
            name: tensor
            for shard in self.shards(wanted, names)
            for name, tensor in self.mapped(shard).items()
            if wanted(name)
        }

    def check_tensors(
        self, missing: Iterable[str], unexpected: Iterable[str], misshapen: Iterable[str]
    ) -> None:
        faults = {
            "lacks": missing,
            "has no place for": unexpected,
            "has the wrong shape for": misshapen,
        }
        for fault, found in faults.items():
            if names := sorted(found):
                raise FocusError(
                    f"{self.model} {fault} {names[0]} ({len(names)} such tensors). Its weights "
                    "and its config.json do not belong together."
                )

    def check_shapes(
        self, found: Mapping[str, torch.Size], wanted: Mapping[str, torch.Size]
    ) -> None:
        misshapen = (name for name in found.keys() & wanted.keys() if found[name] != wanted[name])
        self.check_tensors(wanted.keys() - found.keys(), found.keys() - wanted.keys(), misshapen)

    def json(self, path: Path) -> dict[str, Any]:
        with loading(path):
            return dict(json.loads(path.read_bytes()))


@contextmanager
def loading(what: str | Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the readers raise many kinds, and tokenizers a bare one
        raise FocusError(f"Cannot load {what}: {error}") from error


def check_same(source: Source, fingerprint: str, model: str, option: str = "--model") -> None:
    if fingerprint != source.fingerprint:
        raise FocusError(
            f"The weights in {model} are not those that this folder was exported from. "
            f"Give {option} the original checkpoint, or export again."
        )


def located(source: Source, moved: str | None) -> tuple[str, str | None]:
    """The model and revision that a folder was exported from, unless it has `moved`."""
    return (source.model, source.revision) if moved in (None, source.model) else (str(moved), None)


def fingerprint(tensors: dict[str, torch.Tensor]) -> str:
    """Of the values alone, as transformers saves one checkpoint under different names and types."""
    digests = sorted(
        hashlib.sha256(tensor.float().contiguous().numpy().data).digest()
        for tensor in tensors.values()
        if tensor.is_floating_point()
    )
    return hashlib.sha256(b"".join(digests)).hexdigest()
