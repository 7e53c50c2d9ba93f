"""Read objects and their boxes from annotations in COCO's format."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath

import msgspec

from focus_runtime import FocusError

Box = tuple[float, float, float, float]  # left, top, width, height
Id = int | str


class _Image(msgspec.Struct):
    id: Id
    file_name: str
    width: float | None = None
    height: float | None = None


class _Annotation(msgspec.Struct):
    image_id: Id
    category_id: Id
    bbox: Box
    iscrowd: float | bool | None = False


class _Category(msgspec.Struct):
    id: Id
    name: str


class _File(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


@dataclass(frozen=True)
class Photo:
    path: Path
    objects: dict[str, list[Box]] = field(default_factory=dict)  # by name
    size: tuple[float, float] | None = None  # of the image that the boxes were drawn on


def annotated_photos(annotations: Path, folder: Path, paths: Sequence[Path]) -> list[Photo]:
    """Those of `paths`, the images in `folder`, that have an object. Crowds are left out."""
    try:
        # Not strict, as labelling tools write numbers as text, and whole ones with a point.
        file = msgspec.json.decode(annotations.read_text("utf-8-sig"), type=_File, strict=False)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise FocusError(
            f"{annotations} is not UTF-8 JSON with boxes in COCO's format: {error}. Give "
            "--annotations a file such as instances_train2017.json."
        ) from error
    names = {category.id: category.name for category in file.categories}
    objects: dict[Id, dict[str, list[Box]]] = defaultdict(lambda: defaultdict(list))
    for entry in file.annotations:
        if entry.category_id not in names:
            raise FocusError(f"{annotations} has no category {entry.category_id!r}, but uses it.")
        if not entry.iscrowd and min(entry.bbox[2:]) > 0:
            objects[entry.image_id][names[entry.category_id]].append(entry.bbox)
    if len({image.id for image in file.images}) < len(file.images):
        raise FocusError(f"{annotations} gives two images one id, so their boxes are ambiguous.")

    by_name = defaultdict(list)
    for path in paths:
        by_name[path.name].append(path)
    photos = []
    for image in file.images:
        listed = PureWindowsPath(image.file_name)  # which splits at either slash
        found = by_name[listed.name] if image.id in objects else []
        if len(found) > 1:
            found = [path for path in found if path == folder.joinpath(*listed.parts)]
            if not found:
                raise FocusError(
                    f"{folder} has several {listed.name}. Give --images the right folder."
                )
        size = (image.width, image.height) if image.width and image.height else None
        photos += [Photo(path, dict(sorted(objects[image.id].items())), size) for path in found]
    if len({photo.path for photo in photos}) < len(photos):
        raise FocusError(
            f"{annotations} lists different images under one file name. Give --images the folder "
            "that its paths start from."
        )
    if not photos:
        raise FocusError(f"No image in {folder} has a box in {annotations}. Are they one data set?")
    return sorted(photos, key=lambda photo: photo.path)
