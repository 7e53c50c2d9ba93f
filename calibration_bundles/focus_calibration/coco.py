"""Read images' objects, boxes and captions from annotations in COCO's format."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path, PureWindowsPath

import msgspec

from focus_calibration.input_files import canonical_id, read_document
from focus_runtime import FocusError

Box = tuple[float, float, float, float]  # left, top, width, height
Id = int | str


class _Image(msgspec.Struct):
    id: Id
    file_name: str
    width: float | None = None
    height: float | None = None


class _Annotation(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    bbox: Box | None = None
    iscrowd: float | bool | None = False


class _Category(msgspec.Struct):
    id: Id
    name: str


class _File(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


class _Caption(msgspec.Struct, gc=False):
    image_id: Id
    caption: str


class _Captions(msgspec.Struct):
    annotations: list[_Caption]


@dataclass(frozen=True)
class Labelled:
    id: str
    file_name: str
    size: tuple[float, float] | None  # of the image that the boxes were drawn on
    objects: dict[str, list[Box]]  # by name. A crowd has its name here, but no box.


@dataclass(frozen=True)
class Annotations:
    path: Path
    images: list[Labelled]  # by file name
    categories: list[str]

    def found_in(self, folder: Path, paths: Sequence[Path]) -> dict[Path, Labelled]:
        """Those of `paths`, the images in `folder`, that are listed."""
        located = locate([image.file_name for image in self.images], folder, paths)
        pairs = [(located[x.file_name], x) for x in self.images if x.file_name in located]
        found = dict(sorted(pairs, key=lambda pair: pair[0]))
        if len(found) < len(pairs):
            raise FocusError(
                f"{self.path} lists different images under one file name. Give --images the "
                "folder that its paths start from."
            )
        if not found:
            raise FocusError(f"No image in {folder} is in {self.path}. Are they one data set?")
        return found


@dataclass(frozen=True)
class Photo:
    path: Path
    objects: dict[str, list[Box]] = field(default_factory=dict)  # by name
    size: tuple[float, float] | None = None


def read_annotations(path: Path, *, needs_boxes: bool = False) -> Annotations:
    file = read_document(path, _File, "a file in COCO's format, such as instances_val2014.json")
    canonical = cache(canonical_id)
    names = {canonical(x.id): " ".join(x.name.split()) for x in file.categories}
    objects: dict[str, dict[str, list[Box]]] = defaultdict(dict)
    for entry in file.annotations:
        if (name := names.get(canonical(entry.category_id))) is None:
            raise FocusError(f"{path} has no category {entry.category_id!r}, but uses it.")
        if needs_boxes and not entry.bbox:
            raise FocusError(f"{path} has no bbox for the {name} in image {entry.image_id!r}.")
        boxes = objects[canonical(entry.image_id)].setdefault(name, [])
        if entry.bbox and not entry.iscrowd and min(entry.bbox[2:]) > 0:
            boxes.append(entry.bbox)
    images = [
        Labelled(
            canonical(image.id),
            image.file_name,
            (image.width, image.height) if image.width and image.height else None,
            dict(sorted(objects[canonical(image.id)].items())),
        )
        for image in sorted(file.images, key=lambda image: image.file_name.casefold())
    ]
    if len({image.id for image in images}) < len(images):
        raise FocusError(f"{path} gives two images one id, so their objects are ambiguous.")
    return Annotations(path, images, sorted(set(names.values())))


def read_captions(path: Path) -> dict[str, list[str]]:
    """By image id."""
    file = read_document(path, _Captions, "a file in COCO's format, such as captions_val2014.json")
    captions = defaultdict(list)
    for entry in file.annotations:
        captions[canonical_id(entry.image_id)].append(entry.caption)
    return dict(captions)


def locate(names: Sequence[str], folder: Path, paths: Sequence[Path]) -> dict[str, Path]:
    """The file for each name that has one among `paths`, the images in `folder`."""
    by_name = defaultdict(list)
    for path in paths:
        by_name[path.name.casefold()].append(path)
    located = {}
    for name in names:
        listed = PureWindowsPath(name)  # which splits at either slash
        found = by_name.get(listed.name.casefold(), [])
        if len(found) > 1 and not (
            found := [x for x in found if x == folder.joinpath(*listed.parts)]
        ):
            raise FocusError(f"{folder} has several {listed.name}. Give --images the right folder.")
        if found:
            located[name] = found[0]
    return located


def annotated_photos(annotations: Path, folder: Path, paths: Sequence[Path]) -> list[Photo]:
    """Those of `paths`, the images in `folder`, that have a box."""
    found = read_annotations(annotations, needs_boxes=True).found_in(folder, paths)
    if photos := photos_with_boxes(found):
        return photos
    raise FocusError(f"No image in {folder} has a box in {annotations}.")


def photos_with_boxes(found: dict[Path, Labelled]) -> list[Photo]:
    photos = (
        Photo(path, {name: boxes for name, boxes in image.objects.items() if boxes}, image.size)
        for path, image in found.items()
    )
    return [photo for photo in photos if photo.objects]
