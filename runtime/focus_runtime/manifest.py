"""`manifest.json`: what an engine folder holds. docs/engine-folder.md describes the format."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from focus_runtime.errors import FocusError
from focus_runtime.preprocessing import Preprocessing

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
STAGES = ("stage1.onnx", "stage2.onnx")
SELECTION = "selection.onnx"
PROBE = "probe.npz"
TITLES = {"tensorrt": "TensorRT", "tensorrt_rtx": "TensorRT-RTX"}

Target = Literal["cpu", "cuda", "tensorrt"]
Precision = Literal["auto", "fp32", "fp16", "bf16"]
LibraryName = Literal["tensorrt", "tensorrt_rtx"]
Positive = Annotated[int, Meta(gt=0)]
FileName = Annotated[str, Meta(pattern=r"^\w[\w.-]*\Z")]  # no way out of the folder


class Source(Struct, frozen=True):
    model: str  # a hub id, or an absolute path
    revision: str | None
    fingerprint: str  # of the weights that were exported


class Recipe(Struct, frozen=True):
    """Layers count from 0, and each range includes both ends."""

    source_layers: tuple[int, int]
    focus_layers: tuple[int, int]
    ratio: Annotated[float, Meta(ge=0, le=1)]


class Shapes(Struct, frozen=True):
    tile_size: Positive  # pixels along each side
    patch_size: Positive
    has_cls: bool
    width: Positive  # of the encoder
    output_tokens: Positive  # per tile
    output_width: Positive  # of the language model
    max_batch: Positive  # tiles in one run

    @property
    def patches_per_side(self) -> int:
        return self.tile_size // self.patch_size

    @property
    def tokens(self) -> int:
        return self.patches_per_side**2 + self.has_cls


class FileRecord(Struct, frozen=True):
    size: int
    sha256: str


class Build(Struct, frozen=True):
    """One set of TensorRT engines, and what it runs on."""

    library: LibraryName
    version: str
    gpu: str | None  # None for TensorRT-RTX's portable engines
    stages: tuple[FileName, FileName]

    def __str__(self) -> str:
        return f"{TITLES[self.library]} {self.version} for {self.gpu or 'RTX GPUs from SM 8.0'}"


class Manifest(Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    pipeline: Literal["encoder"] = "encoder"
    family: str
    source: Source
    target: Target
    precision: Precision
    recipe: Recipe
    preprocessing: Preprocessing
    shapes: Shapes
    files: dict[FileName, FileRecord]
    builds: tuple[Build, ...] = ()

    @property
    def most_tiles(self) -> int:
        return self.preprocessing.most_tiles(self.shapes.tile_size)

    def to_json(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"


def graph_precision(target: Target, precision: Precision) -> Precision:
    """The type written in the graphs. For a CPU, OpenVINO derives bf16 from an fp32 graph."""
    return "fp32" if precision == "auto" or (target, precision) == ("cpu", "bf16") else precision


class _Header(Struct):
    format_version: int


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise FocusError(
            f"{folder} is not an engine folder: there is no {path}. "
            "Make one with `focus-export FAMILY --out DIR`."
        )
    try:
        text = path.read_text("utf-8-sig")
        version = msgspec.json.decode(text, type=_Header).format_version
        if version > FORMAT_VERSION:
            raise FocusError(
                f"{path} has format version {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade focus-runtime."
            )
        manifest = msgspec.json.decode(text, type=Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise FocusError(f"{path} is damaged: {error}. Copy or export the folder again.") from error
    engines = (name for build in manifest.builds for name in build.stages)
    if unlisted := {*STAGES, SELECTION, PROBE, *engines} - set(manifest.files):
        raise FocusError(f"{path} is damaged: it has no checksum for {min(unlisted)}.")
    return manifest
