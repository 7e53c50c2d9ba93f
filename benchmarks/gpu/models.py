"""Export random checkpoints for a part's backend, and load them."""

from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu.part import Part
from focus_export.decoders.export import export as export_decoder
from focus_export.export import export as export_encoder
from focus_export.families import DECODERS
from focus_runtime import load

TYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def export(part: Part, family: str, name: str = "engine", **options: Any) -> Path:
    """Unverified, as that could fall back to fp32, which is not what the targets are for."""
    part.note(stage=f"exporting {name}")
    (export_decoder if family in DECODERS else export_encoder)(
        family,
        part.folder / name,
        target="tensorrt" if part.backend == "tensorrt" else "cuda",
        precision="fp32" if part.rehearsal else None,  # a tiny model's one token is 4%
        verify=False,
        **options,
    )
    return part.folder / name


def probed(part: Part, folder: Path) -> Any:
    """The probe runs uncompiled, so the first shapes compiled are ours, as on any later load."""
    part.note(stage=f"loading {folder.name}")
    with torch.compiler.set_stance("force_eager"):
        engine = load(folder, part.backend)
    part.note(stage="compiling and measuring", backend=engine.backend.description)
    return engine
