"""A bundle: what was measured for one checkpoint. docs/bundles.md describes the format."""

import hashlib
import math
import os
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct

from focus_runtime.errors import FocusError
from focus_runtime.files import replacing
from focus_runtime.manifest import DecoderManifest, Manifest, Recipe, Source
from focus_runtime.versioned import read_versioned

FORMAT_VERSION = 2
MAX_BYTES = 1 << 27  # a bundle of every head of a 70B model takes a quarter of this

Index = Annotated[int, Meta(ge=0)]
ScaleName = Literal["global", "instance"]


class Head(Struct, frozen=True):
    layer: Index
    head: Index
    sigma: Annotated[float, Meta(ge=0)]
    direction: tuple[float, ...]  # the unit vector from degraded to clean


class Scale(Struct, frozen=True):
    name: ScaleName
    pairs: Index
    heads: Annotated[tuple[Head, ...], Meta(min_length=1)]  # the best first
    auc: tuple[tuple[float, ...], ...]  # [layers][heads]
    chance: float  # the AUC that the best of this many heads may reach by luck

    @property
    def best_auc(self) -> float:
        return max(map(max, self.auc))

    @property
    def separates(self) -> bool:
        return self.best_auc > self.chance


class Uvc(Struct, frozen=True):
    strength: float
    scales: Annotated[tuple[Scale, ...], Meta(min_length=1)]

    def __post_init__(self) -> None:
        for scale in self.scales:
            layers, heads, size = self.shape
            if [len(row) for row in scale.auc] != [heads] * layers or not all(
                head.layer < layers and head.head < heads and len(head.direction) == size
                for head in scale.heads
            ):
                raise ValueError("its heads do not fit one table")

    @property
    def shape(self) -> tuple[int, int, int]:
        auc = self.scales[0].auc
        return len(auc), len(auc[0]) if auc else 0, len(self.scales[0].heads[0].direction)

    def shift(self, strength: float | None = None) -> np.ndarray:
        """`[layers, heads, head size]`. The scales share the strength equally."""
        share = check_strength(self.strength if strength is None else strength) / len(self.scales)
        table = np.zeros(self.shape)
        for scale in self.scales:
            for head in scale.heads:
                table[head.layer, head.head] += share * head.sigma * np.array(head.direction)
        return table.astype(np.float32)

    def doubts(self) -> list[str]:
        return [
            f"No head separates clean from degraded at the {scale.name} scale: the best AUC is "
            f"{scale.best_auc:.3f}, and luck alone may give {scale.chance:.3f}. These shifts may "
            "be noise. Calibrate on more images, or with another --degradation."
            for scale in self.scales
            if not scale.separates
        ]


class Bundle(Struct, frozen=True, kw_only=True):
    family: str
    source: Source
    data: dict[str, str | int]  # what it was measured on
    recipe: Recipe | None = None  # for an encoder
    concentration: tuple[float, ...] = ()  # by layer, if the recipe was found from it
    uvc: Uvc | None = None  # for a decoder

    def check_source(self, source: Source) -> None:
        if self.source.fingerprint != source.fingerprint:
            raise FocusError(
                f"The bundle was made for other weights: those of {self.family} "
                f"{self.source.model}, not {source.model}. Make one for this checkpoint itself."
            )

    def check_fits(self, manifest: Manifest) -> None:
        self.check_source(manifest.source)
        if isinstance(manifest, DecoderManifest):
            if self.uvc is None or self.uvc.shape != manifest.shapes.shift:
                raise FocusError("The bundle has no shifts for this decoder's heads.")
            return
        ours, theirs = manifest.recipe, self.require_recipe()
        if (ours.source_layers, ours.focus_layers) != (theirs.source_layers, theirs.focus_layers):
            raise FocusError(
                "The bundle's source or focus layers are not this folder's, and layers are fixed "
                "at export. Export again with --bundle."
            )
        if ours.averages_values != theirs.averages_values:
            raise FocusError(
                f"The bundle's strategy is {theirs.strategy} and this folder's is {ours.strategy}, "
                "and value-mean is fixed at export. Export again with --bundle."
            )

    def require_recipe(self) -> Recipe:
        if self.recipe is None:
            raise FocusError("The bundle has no recipe for an encoder.")
        return self.recipe


class _File(Struct):
    format_version: int
    sha256: str  # of `bundle` without white space between its tokens
    bundle: msgspec.Raw


def check_strength(strength: float) -> float:
    if not math.isfinite(strength):
        raise FocusError(f"The strength must be a finite number, not {strength}.")
    return strength


def fitting_bundle(bundle: Bundle | str | os.PathLike[str], manifest: Manifest) -> Bundle:
    bundle = bundle if isinstance(bundle, Bundle) else read_bundle(bundle)
    bundle.check_fits(manifest)
    return bundle


def write_bundle(path: str | os.PathLike[str], bundle: Bundle) -> None:
    body = msgspec.json.encode(bundle)
    file = _File(FORMAT_VERSION, hashlib.sha256(body).hexdigest(), msgspec.Raw(body))
    with replacing(Path(path)) as partial:
        partial.write_bytes(msgspec.json.encode(file) + b"\n")


def read_bundle(path: str | os.PathLike[str]) -> Bundle:
    path = Path(path)
    fault, remedy = "is damaged or not a bundle", "Copy it again, or make it anew."
    if not path.is_file():
        raise FocusError(f"There is no bundle file at {path}.")
    if path.stat().st_size > MAX_BYTES:
        raise FocusError(f"{path} is too large to be a bundle.")
    file = read_versioned(path, _File, FORMAT_VERSION, fault, remedy)
    body = msgspec.json.format(bytes(file.bundle), indent=-1)
    if hashlib.sha256(body).hexdigest() != file.sha256:
        raise FocusError(
            f"{path} does not match its checksum, so it was edited or damaged. {remedy}"
        )
    try:
        return msgspec.json.decode(body, type=Bundle)
    except msgspec.DecodeError as error:
        raise FocusError(f"{path} {fault}: {error}. {remedy}") from error
