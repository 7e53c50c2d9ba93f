"""The `focus-run` command."""

import argparse
import logging
import zipfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from focus_runtime import commands
from focus_runtime.build import build_engines
from focus_runtime.engine import Result, load
from focus_runtime.errors import FocusError, ImageError
from focus_runtime.files import replacing
from focus_runtime.folder import open_folder
from focus_runtime.manifest import Manifest
from focus_runtime.picture import mask_picture
from focus_runtime.selection import check_ratio, kept_count

log = logging.getLogger(__name__)


def encode(arguments: argparse.Namespace) -> int:
    images: list[str] = arguments.images
    labels = [f"_{index}" for index in range(len(images))] if len(images) > 1 else [""]
    picture: Path | None = arguments.picture
    pictures = [picture.with_stem(picture.stem + label) for label in labels] if picture else []
    _check_outputs(arguments.out, pictures, images)
    if arguments.ratio is not None:
        check_ratio(arguments.ratio)
    engine = load(arguments.folder, arguments.backend)

    rows: list[dict[str, object]] = []
    lines = []
    with ExitStack() as stack:
        archive = None  # opened at the first result, so that a failure keeps an earlier file
        for index, result in enumerate(engine.encode_each(images, ratio=arguments.ratio)):
            name = images[index]
            if isinstance(result, ImageError):
                log.error("focus-run: %s", result)
                rows.append({"image": name, "error": str(result)})
                continue
            if archive is None:
                partial = stack.enter_context(replacing(arguments.out))
                archive = stack.enter_context(zipfile.ZipFile(partial, "w"))
            _store(archive, labels[index], name, result)
            if pictures:
                drawn = mask_picture(engine.prepare(name), result.keep, engine.manifest.shapes)
                with replacing(pictures[index]) as partial:
                    drawn.save(partial, "PNG")
            shape, kept = list(result.embeddings.shape), int(result.keep.sum())
            rows.append({"image": name, "embeddings": shape, "grid": result.grid, "kept": kept})
            lines.append(f"{name}: embeddings {shape}, kept {kept} of {result.keep.size} tokens")
            if len(images) > 1:
                log.info("Encoded %d of %d", index + 1, len(images))
    if lines or arguments.json:
        data = {"backend": engine.backend.description, "images": rows}
        commands.report(arguments, data, "\n".join(lines))
    return 0 if len(lines) == len(images) else 1


def _check_outputs(out: Path, pictures: Sequence[Path], images: Sequence[str]) -> None:
    """Refuse, before any work, an output that cannot be written or would destroy an input."""
    inputs = {Path(image).resolve() for image in images}
    for path, suffix in [(out, ".npz"), *((picture, ".png") for picture in pictures)]:
        if path.suffix.lower() != suffix or path.is_dir():
            raise FocusError(f"{path} must be a {suffix} file.")
        if path.resolve() in inputs:
            raise FocusError(f"{path} is one of the images. Choose another name for the output.")
        path.parent.mkdir(parents=True, exist_ok=True)


def _store(archive: zipfile.ZipFile, label: str, name: str, result: Result) -> None:
    """Write as `numpy.savez` does, but an image at a time, so that memory stays flat."""
    for key, value in {**vars(result), "image": name}.items():
        with archive.open(f"{key}{label}.npy", "w", force_zip64=True) as member:
            np.save(member, value, allow_pickle=False)


def build(arguments: argparse.Namespace) -> None:
    built = build_engines(arguments.folder)
    commands.report(arguments, built, f"Built with {built}: {', '.join(built.stages)}")


def inspect(arguments: argparse.Namespace) -> None:
    manifest = open_folder(arguments.folder).manifest
    commands.report(arguments, manifest, summary(manifest))


def summary(manifest: Manifest) -> str:
    shapes, recipe, source = manifest.shapes, manifest.recipe, manifest.source
    kept = kept_count(recipe.ratio, shapes.tokens)
    size = sum(file.size for file in manifest.files.values())
    rows = {
        "family": manifest.family,
        "source": source.model + (f" at {source.revision}" if source.revision else ""),
        "target": f"{manifest.target}, precision {manifest.precision}",
        "source layers": "{}-{}".format(*recipe.source_layers),
        "focus layers": "{}-{}".format(*recipe.focus_layers),
        "ratio": f"{recipe.ratio}: selects {kept} of {shapes.tokens} tokens a tile",
        "tiles": f"{shapes.tile_size} px, up to {manifest.most_tiles} an image",
        "max batch": f"{shapes.max_batch} tiles",
        "embeddings": f"{shapes.output_tokens} x {shapes.output_width} a tile",
        "engines": "; ".join(map(str, manifest.builds)) or "none",
        "files": f"{len(manifest.files)}, {size / 1e6:.1f} MB, checksums match",
    }
    return "\n".join(f"{name:14} {value}" for name, value in rows.items())


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="focus-run", description="Run an engine folder.")
    group = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(run: commands.Command, summary: str, example: str) -> argparse.ArgumentParser:
        name = run.__name__
        command = commands.add_command(group, name, run, summary, f"focus-run {name} {example}")
        command.add_argument("folder", type=Path, metavar="DIR", help="the engine folder")
        return command

    command = add(encode, "turn images into embeddings", "engine/ photo.jpg --out photo.npz")
    command.add_argument("images", nargs="+", metavar="IMAGE")
    command.add_argument("--out", type=Path, required=True, metavar="FILE.npz")
    command.add_argument("--picture", type=Path, metavar="FILE.png", help="also draw the mask")
    commands.add_ratio(command)
    commands.add_backend(command)
    add(build, "build TensorRT engines for this device", "engine/")
    add(inspect, "check an engine folder's files and show what it holds", "engine/")
    return commands.run(parser, argv)
