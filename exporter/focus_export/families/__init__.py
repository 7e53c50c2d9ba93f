"""Model families, one file each. A file is imported on use, as it brings in torch."""

import re
from importlib import import_module
from typing import TYPE_CHECKING, Any

from focus_runtime import FocusError

if TYPE_CHECKING:
    from focus_export.families.base import Family
    from focus_export.families.llada import Llada

ENCODERS = {
    "llava": "llava-hf/llava-1.5-7b-hf",
    "shikra": "shikras/shikra-7b-delta-v1",
    "qwen2.5-vl": "Qwen/Qwen2.5-VL-7B-Instruct",
    "internvl": "OpenGVLab/InternVL2_5-8B",
    "smolvlm": "HuggingFaceTB/SmolVLM-256M-Instruct",
}
DECODERS = {
    "llada": "GSAI-ML/LLaDA-8B-Instruct",
    "mmada": "Gen-Verse/MMaDA-8B-MixCoT",
    "lumina": "Alpha-VLLM/Lumina-DiMOO",
}
DEFAULT_MODELS = ENCODERS | DECODERS
ONNX = "onnx"  # stands as the family of a graph that someone else exported


def get_family(name: str) -> "Family":
    family: Family = _family(name, ENCODERS)
    return family


def get_decoder_family(name: str) -> "Llada":
    family: Llada = _family(name, DECODERS)
    return family


def model_types(name: str) -> tuple[str, ...]:
    return tuple(_family(name, DEFAULT_MODELS).model_types)


def _family(name: str, choices: dict[str, str]) -> Any:
    if name not in choices:
        raise FocusError(f"There is no family {name!r}. Choose from {', '.join(choices)}.")
    module = re.sub(r"\W", "_", name)
    return import_module(f"{__name__}.{module}").FAMILY
