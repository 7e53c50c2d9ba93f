"""The `focus-run` command."""

import argparse
import logging
import zipfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import asdict

from focus_runtime import commands
from focus_runtime.arrays import read_array
from focus_runtime.bench.regression import TOLERANCE
from focus_runtime.bench.running import run_bench
from focus_runtime.build import build_engines
from focus_runtime.bundle import Bundle, fitting_bundle, read_bundle
from focus_runtime.decoding.display import filling_in, printable
from focus_runtime.decoding.unmasking import Settings
from focus_runtime.encoder import Result
from focus_runtime.engine import load
from focus_runtime.errors import FocusError, ImageError
from focus_runtime.files import check_outputs, replacing
from focus_runtime.folder import Folder, open_folder
from focus_runtime.images import read_image, with_folders_listed
from focus_runtime.manifest import DecoderManifest, EncoderManifest
from focus_runtime.masking import masking_for
from focus_runtime.picture import mask_picture
from focus_runtime.serving import chat_request
from focus_runtime.serving import options as serving
from focus_runtime.summaries import bundle_summary, folder_summary

log = logging.getLogger(__name__)

SAMPLING = ("steps", "block", "temperature", "seed", "guidance", "stop", "refresh", "threshold")
LENGTH = 128


def encode(arguments: argparse.Namespace) -> int:
    images = with_folders_listed(arguments.images)
    labels = (
        [f"_{index}" for index in range(len(images))] if images != arguments.images[:1] else [""]
    )
    picture: Path | None = arguments.picture
    pictures = [picture.with_stem(picture.stem + label) for label in labels] if picture else []
    check_outputs([arguments.out], ".npz", images)
    check_outputs(pictures, ".png", images)
    options = commands.masking_options(arguments)
    keep = read_array(arguments.keep) if arguments.keep else None
    folder = open_folder(arguments.folder, EncoderManifest)
    bundle = _checked_bundle(arguments, folder.manifest, own_mask=keep is not None)
    engine = load(folder, arguments.backend, bundle)

    rows: list[dict[str, object]] = []
    lines = []
    with ExitStack() as stack:
        archive = None  # opened at the first result, so that a failure keeps an earlier file
        for index, result in enumerate(engine.encode_each(images, keep=keep, **options)):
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


def _checked_bundle(
    arguments: argparse.Namespace, manifest: EncoderManifest, *, own_mask: bool = False
) -> Bundle | None:
    """A mistake in it, or in the masking, is refused before the weights load."""
    bundle = fitting_bundle(arguments.bundle, manifest) if arguments.bundle else None
    recipe = bundle.require_recipe() if bundle else manifest.recipe
    masking_for(recipe, own_mask=own_mask, **commands.masking_options(arguments))
    return bundle


def _store(archive: zipfile.ZipFile, label: str, name: str, result: Result) -> None:
    """Write as `numpy.savez` does, but an image at a time, so that memory stays flat."""
    for key, value in {**vars(result), "image": name}.items():
        with archive.open(f"{key}{label}.npy", "w", force_zip64=True) as member:
            np.save(member, value, allow_pickle=False)


def generate(arguments: argparse.Namespace) -> None:
    folder = open_folder(arguments.folder)
    _refuse_stray(arguments, folder, (*commands.MASKING, *serving.NAMES), (*SAMPLING, "strength"))
    ask = _decode if isinstance(folder.manifest, DecoderManifest) else _ask_server
    data = ask(arguments, folder)
    if not data["ended"]:
        log.info("The answer fills its %d tokens. --length gives it more.", arguments.length)
    commands.report(arguments, data, printable(data["text"]))


def _decode(arguments: argparse.Namespace, folder: Folder[DecoderManifest]) -> dict[str, Any]:
    options = commands.given(arguments, SAMPLING)
    Settings(**options).check_fits(folder.manifest)  # a mistake is refused before the weights load
    image = read_image(arguments.image) if arguments.image else None
    engine = load(folder, arguments.backend, arguments.bundle)
    options |= {"length": arguments.length, "strength": arguments.strength}
    with filling_in(engine) as on_step:
        answer = engine.generate(image, arguments.prompt, on_step=on_step, **options)
    return {"backend": engine.backend.description, **vars(answer), "ids": answer.ids.tolist()}


def _ask_server(arguments: argparse.Namespace, folder: Folder[EncoderManifest]) -> dict[str, Any]:
    from focus_runtime.serving.endpoint import Request  # only here is an HTTP library needed

    if arguments.endpoint is None:
        raise FocusError(
            f"{folder.path} holds an encoder, which has no language model. Give --endpoint a vLLM "
            "server, or get the embeddings with `focus-run encode`."
        )
    if arguments.image is None:
        raise FocusError("An encoder needs an image. Name one after the folder.")
    image, bundle = read_image(arguments.image), _checked_bundle(arguments, folder.manifest)
    endpoint = serving.open_endpoint(arguments, folder.manifest)
    engine = load(folder, arguments.backend, bundle)
    result = engine.encode(image, **commands.masking_options(arguments))
    chat = chat_request(engine, result, arguments.prompt)
    (answer,) = endpoint.ask([Request(chat, len(result.embeddings), arguments.length)])
    if isinstance(answer, ImageError):
        raise answer
    return {"backend": engine.backend.description, "model": endpoint.model, **vars(answer)}


def _refuse_stray(
    arguments: argparse.Namespace,
    folder: Folder[Any],
    for_encoders: Sequence[str],
    for_decoders: Sequence[str],
) -> None:
    is_decoder = isinstance(folder.manifest, DecoderManifest)
    if stray := commands.given(arguments, for_encoders if is_decoder else for_decoders):
        kind = "an encoder's" if is_decoder else "a decoder's"
        raise FocusError(f"`{min(stray)}` is {kind} option, and {folder.path} is not one.")


def bench(arguments: argparse.Namespace) -> int:
    folder, given = open_folder(arguments.folder), vars(arguments)
    decoding = (*SAMPLING, "prompt", "length", "strength")
    _refuse_stray(arguments, folder, commands.MASKING, decoding)
    report, comparison = run_bench(
        lambda: load(folder, arguments.backend, arguments.bundle),
        with_folders_listed(arguments.images),
        **{name: given[name] for name in ("save", "baseline", "runs", "tolerance")},
        **commands.given(arguments, (*commands.MASKING, *decoding)),
    )
    data = asdict(report)
    if comparison:
        data["baseline"] = asdict(comparison) | {"regressed": comparison.regressed}
    commands.report(arguments, data, f"{report}\n{comparison}" if comparison else str(report))
    return int(bool(comparison and comparison.regressed))


def build(arguments: argparse.Namespace) -> None:
    built = build_engines(arguments.folder)
    commands.report(arguments, built, f"Built with {built}: {', '.join(built.stages)}")


def inspect(arguments: argparse.Namespace) -> None:
    if arguments.folder.is_file():
        bundle = read_bundle(arguments.folder)
        commands.report(arguments, bundle, printable(bundle_summary(bundle)))
    else:
        manifest = open_folder(arguments.folder).manifest
        commands.report(arguments, manifest, folder_summary(manifest))


def add_generate_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("image", nargs="?", metavar="IMAGE", help="left out for llada, which reads only text")
    add("--prompt", required=True, metavar="TEXT")
    add_length(add)
    commands.add_bundle(
        command, "a decoder's shifts or an encoder's recipe (default: the folder's)"
    )
    commands.add_backend(command)
    add_decoding(command.add_argument_group("for a decoder").add_argument)
    encoder = command.add_argument_group("for an encoder")
    serving.add_endpoint(encoder)
    commands.add_masking(encoder)
    command.set_defaults(length=LENGTH)


def add_bench_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("images", nargs="*", metavar="IMAGE", help="files or folders (default: a drawn photo)")
    either = command.add_mutually_exclusive_group().add_argument
    either("--save", type=Path, metavar="FILE", help="keep the result as a baseline")
    either("--baseline", type=Path, metavar="FILE", help="exit with 1 if slower than this one")
    about = "the slowdown to allow beyond the noise (default: %(default)s)"
    add("--tolerance", type=float, default=TOLERANCE, metavar="SHARE", help=about)
    add("--runs", type=commands.positive, metavar="N", help="default: 30, in 5 to 120 seconds")
    commands.add_bundle(command, "in place of the folder's own")
    commands.add_backend(command)
    commands.add_masking(command)
    add = command.add_argument_group("for a decoder").add_argument
    add("--prompt", metavar="TEXT")
    add_length(add)
    add_decoding(add)


def add_length(add: Callable[..., object]) -> None:
    add("--length", type=commands.positive, metavar="N", help=f"answer tokens (default: {LENGTH})")


def add_decoding(add: Callable[..., object]) -> None:
    """An option that is not given is None."""
    add("--strength", type=float, metavar="S", help="default: the bundle's; 0: no shifts")
    add("--temperature", type=float, metavar="T", help="default: 0, the likeliest")
    add("--seed", type=int, metavar="N", help="makes a temperature's draws repeatable")
    add("--guidance", type=float, metavar="G", help="its scale (default: 0, none)")
    about = "carry on past end of text"
    add("--no-stop", dest="stop", action="store_false", default=None, help=about)
    commands.add_pace(add)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="focus-run", description="Run an engine folder.")
    group = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(
        run: commands.Command, summary: str, example: str, path: str = "DIR"
    ) -> argparse.ArgumentParser:
        name = run.__name__
        command = commands.add_command(group, name, run, summary, f"focus-run {name} {example}")
        command.add_argument(
            "folder",
            type=Path,
            metavar=path,
            help="the engine folder" + " or bundle" * (path != "DIR"),
        )
        return command

    command = add(encode, "turn images into embeddings", "engine/ photo.jpg --out photo.npz")
    command.add_argument("images", nargs="+", metavar="IMAGE", help="files, or folders of them")
    command.add_argument("--out", type=Path, required=True, metavar="FILE.npz")
    command.add_argument("--picture", type=Path, metavar="FILE.png", help="also draw the mask")
    commands.add_masking(command)
    command.add_argument("--keep", type=Path, metavar="FILE.npy", help="your own bool mask")
    commands.add_bundle(command, "take the strategy and ratio from this bundle")
    commands.add_backend(command)
    example = 'engine/ photo.jpg --prompt "Is there a dog?" --bundle uvc.bundle'
    about = "answer a question with a diffusion decoder, or with an encoder and a vLLM server"
    add_generate_options(add(generate, about, example))
    add_bench_options(
        add(bench, "time an engine, or test it against a baseline", "engine/ --save base.json")
    )
    add(build, "build TensorRT engines for this device", "engine/")
    add(
        inspect, "check an engine folder or a bundle, and show what it holds", "engine/", "DIR|FILE"
    )
    return commands.run(parser, argv)
