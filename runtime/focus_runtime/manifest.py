"""`manifest.json`: what an engine folder holds. docs/engine-folder.md describes the format."""

import hashlib
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from focus_runtime.decoding.prompt import Layout
from focus_runtime.errors import FocusError
from focus_runtime.pieces import EncoderLayout
from focus_runtime.preprocessing import Area, Preprocessing
from focus_runtime.versioned import read_versioned

FORMAT_VERSION = 3
MANIFEST = "manifest.json"
STAGES = ("stage1.onnx", "stage2.onnx")
SELECTION = "selection.onnx"
DECODER = "decoder.onnx"
SAMPLER = "sampler.onnx"
IMAGE_TOKENIZER = "image_tokenizer.onnx"
TEXT_TOKENIZER = "tokenizer.json"
PROBE = "probe.npz"
BUNDLE = "default.bundle"
TITLES = {"tensorrt": "TensorRT", "tensorrt_rtx": "TensorRT-RTX"}

Target = Literal["cpu", "cuda", "tensorrt"]
Precision = Literal["auto", "fp32", "fp16", "bf16"]
Integers = Literal["int8", "int4"]
Strategy = Literal["dpp", "topk", "value-mean", "none"]
LibraryName = Literal["tensorrt", "tensorrt_rtx"]
Positive = Annotated[int, Meta(gt=0)]
FileName = Annotated[str, Meta(pattern=r"^\w[\w.-]*\Z")]  # no way out of the folder


class Source(Struct, frozen=True):
    model: str  # a hub id, or an absolute path
    revision: str | None
    fingerprint: str  # of the weights that were exported
    options: dict[str, str] = {}  # what else export was told about it, such as its vision tower


class Recipe(Struct, frozen=True):
    """Layers count from 0, and each range includes both ends."""

    source_layers: tuple[int, int]
    focus_layers: tuple[int, int]
    ratio: Annotated[float, Meta(ge=0, le=1)]
    strategy: Strategy = "dpp"

    @property
    def averages_values(self) -> bool:
        """The one strategy that has graphs of its own."""
        return self.strategy == "value-mean"


class AnySize(Struct, frozen=True):
    """Of an encoder that takes a whole image as its one tile, and attends within windows."""

    window: Positive  # patches along each side
    max_patches: Positive
    max_windows: Positive


class Shapes(Struct, frozen=True):
    tile_size: Positive  # pixels along each side; with `any_size`, of the smallest image
    patch_size: Positive
    has_cls: bool
    width: Positive  # of the encoder
    output_tokens: Positive  # for a square of `tile_size`
    output_width: Positive  # of the language model
    max_batch: Positive  # tiles in one run
    registers: Annotated[int, Meta(ge=0)] = 0  # further tokens between CLS and the patches
    any_size: AnySize | None = None

    @property
    def patches_per_side(self) -> int:
        return self.tile_size // self.patch_size

    @property
    def square_size(self) -> int:
        """Of the squares that a host cuts an image into."""
        return self.patch_size if self.any_size else self.tile_size

    @property
    def tokens(self) -> int:
        """Of a tile, or of the largest image."""
        patches = self.any_size.max_patches if self.any_size else self.patches_per_side**2
        return self.has_cls + self.registers + patches

    def tokens_for(self, grid: tuple[int, int]) -> int:
        return grid[0] * grid[1] if self.any_size else self.tokens

    def outputs_for(self, tokens: int) -> int:
        return self.output_tokens * (tokens // self.patches_per_side**2 if self.any_size else 1)


class DecoderShapes(Struct, frozen=True):
    layers: Annotated[int, Meta(gt=0, le=1024)]  # each has tensors of its own
    heads: Positive
    head_size: Positive
    vocabulary: Positive
    group_size: Positive  # the sampler draws a group of tokens, then one of its members
    max_length: Positive  # of a prompt and its answer
    max_block: Positive
    max_batch: Positive  # sequences in one run

    @property
    def shift(self) -> tuple[int, int, int]:
        return self.layers, self.heads, self.head_size

    @property
    def draws(self) -> int:
        """The random numbers that one proposal takes."""
        return -(-self.vocabulary // self.group_size) + self.group_size


class ImageTokenizer(Struct, frozen=True):
    source: Source
    preprocessing: Preprocessing
    stride: Positive  # pixels along each side of a code
    channels: Positive  # of the latents

    @property
    def most_codes(self) -> int:
        return max(width * height for width, height in self.preprocessing.sizes) // self.stride**2


class Quantization(Struct, frozen=True):
    """An encoder's weights and activations, or a decoder's weights. The rest is in `precision`."""

    type: Integers
    products: int  # the matrix products that it covers
    left_out: int = 0  # and those that were too sensitive
    logit_error: float | None = None  # a decoder's, against the source model on the probe

    def __str__(self) -> str:
        covered = f"{self.type} in {self.products} of {self.products + self.left_out} products"
        error = self.logit_error
        return covered if error is None else f"{covered}, which changes the logits by {error:.1%}"


class FileRecord(Struct, frozen=True):
    size: int
    sha256: str


class Build(Struct, frozen=True):
    """One set of TensorRT engines, and what it runs on."""

    library: LibraryName
    version: str
    gpu: str | None  # None for TensorRT-RTX's portable engines
    stages: tuple[FileName, ...]  # an engine for each of the manifest's `graphs`

    def __str__(self) -> str:
        return f"{TITLES[self.library]} {self.version} for {self.gpu or 'RTX GPUs from SM 8.0'}"


class _Manifest(Struct, frozen=True, kw_only=True, tag_field="pipeline"):
    format_version: int = FORMAT_VERSION
    family: str
    source: Source
    target: Target
    precision: Precision
    quantization: Quantization | None = None
    files: dict[FileName, FileRecord]
    builds: tuple[Build, ...] = ()

    @property
    def integer_bits(self) -> int | None:
        return int(self.quantization.type.removeprefix("int")) if self.quantization else None

    def to_json(self) -> bytes:
        fields = msgspec.to_builtins(self) | {"sha256": ""}
        fields["sha256"] = hashlib.sha256(msgspec.json.encode(fields)).hexdigest()
        return msgspec.json.format(msgspec.json.encode(fields)) + b"\n"


class EncoderManifest(_Manifest, frozen=True, kw_only=True, tag="encoder"):
    recipe: Recipe
    preprocessing: Preprocessing
    shapes: Shapes
    layout: EncoderLayout | None = None

    @property
    def graphs(self) -> tuple[str, ...]:
        """Those that a GPU runs."""
        return STAGES

    @property
    def required_files(self) -> tuple[str, ...]:
        return *self.graphs, SELECTION, PROBE

    @property
    def layout_fits(self) -> bool:
        layout, shapes = self.layout, self.shapes
        if layout is None or not shapes.any_size:
            return layout is None or layout.merge is None
        return layout.tiles is None and layout.merge in (None, shapes.patches_per_side)

    @property
    def most_tiles(self) -> int:
        return self.preprocessing.most_tiles(self.shapes.tile_size)

    @property
    def max_pixels(self) -> int | None:
        last = self.preprocessing.steps[-1]
        return last.max_pixels if isinstance(last, Area) else None


class DecoderManifest(_Manifest, frozen=True, kw_only=True, tag="decoder"):
    shapes: DecoderShapes
    mask_id: Annotated[int, Meta(ge=0)]
    end_ids: Annotated[tuple[int, ...], Meta(min_length=1)]  # end of text comes first
    layout: Layout | None  # None without a text tokenizer
    image_tokenizer: ImageTokenizer | None

    @property
    def decodes_fast(self) -> bool:
        """Whether its graphs take a cache and a threshold."""
        return self.format_version >= 3

    @property
    def graphs(self) -> tuple[str, ...]:
        return DECODER, SAMPLER, *([IMAGE_TOKENIZER] if self.image_tokenizer else [])

    @property
    def required_files(self) -> tuple[str, ...]:
        return *self.graphs, PROBE, *([TEXT_TOKENIZER] if self.layout else [])


Manifest = EncoderManifest | DecoderManifest


class _Sealed(Struct):
    sha256: object = None  # of the text without white space between tokens, and with this empty


def graph_precision(target: Target, precision: Precision) -> Precision:
    """The type written in the graphs. For a CPU, OpenVINO derives bf16 from an fp32 graph."""
    return "fp32" if precision == "auto" or (target, precision) == ("cpu", "bf16") else precision


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise FocusError(
            f"{folder} is not an engine folder: there is no {path}. "
            "Make one with `focus-export FAMILY --out DIR`."
        )
    manifest: Manifest = read_versioned(
        path, Manifest, FORMAT_VERSION, "is damaged", "Copy or export the folder again."
    )
    engines = (name for build in manifest.builds for name in build.stages)
    if unlisted := {*manifest.required_files, *engines} - set(manifest.files):
        raise FocusError(f"{path} is damaged: it has no checksum for {min(unlisted)}.")
    if any(len(build.stages) != len(manifest.graphs) for build in manifest.builds):
        raise FocusError(f"{path} is damaged: a build does not have one engine for each graph.")
    if isinstance(manifest, EncoderManifest) and not manifest.layout_fits:
        raise FocusError(f"{path} is damaged: its layout does not fit its shapes.")
    _check_seal(path)
    return manifest


def _check_seal(path: Path) -> None:
    text = path.read_text("utf-8-sig")
    sha256 = msgspec.json.decode(text, type=_Sealed).sha256
    blanked = msgspec.json.format(text, indent=-1).replace(str(sha256), "", 1)
    if sha256 not in (None, hashlib.sha256(blanked.encode()).hexdigest()):
        raise FocusError(
            f"{path} does not match its checksum, so it was edited or damaged. Copy or export the "
            "folder again. To edit it on purpose, remove its last key, sha256."
        )
