"""Model families, one file each. A file is imported on use, as it brings in torch."""

from importlib import import_module
from typing import TYPE_CHECKING

from focus_runtime import FocusError

if TYPE_CHECKING:
    from focus_export.families.base import Family

DEFAULT_MODELS = {
    "llava": "llava-hf/llava-1.5-7b-hf",
    "smolvlm": "HuggingFaceTB/SmolVLM-256M-Instruct",
}


def get_family(name: str) -> "Family":
    if name not in DEFAULT_MODELS:
        raise FocusError(f"There is no family {name!r}. Choose from {', '.join(DEFAULT_MODELS)}.")
    family: Family = import_module(f"{__name__}.{name}").FAMILY
    return family
