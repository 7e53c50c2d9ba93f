"""The `focus-export` command. torch is imported only once the arguments are known to be sound."""

import argparse
import os
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, get_args

from focus_calibration.evaluation.answerer import Prompt
from focus_export import calibrate_command, evaluate_commands, score_commands
from focus_export.families import DECODERS, DEFAULT_MODELS, ENCODERS, ONNX
from focus_runtime import commands
from focus_runtime.commands import layer_range, positive
from focus_runtime.images import with_folders_listed
from focus_runtime.manifest import DecoderManifest, Target, read_manifest
from focus_runtime.summaries import folder_summary


def _options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Every other argument is named as the function's is."""
    return {name: value for name, value in vars(arguments).items() if name not in ("run", "json")}


def export(arguments: argparse.Namespace) -> None:
    module = "decoders.export" if arguments.family in DECODERS else "export"
    options = _options(arguments)
    options["target"] = None if arguments.target == "auto" else arguments.target
    exported = import_module(f"focus_export.{module}").export(**options)
    lines = [f"Wrote {arguments.out}", folder_summary(exported.manifest)]
    lines.append(str(exported.verification or "Not verified. Run `focus-export verify`."))
    commands.report(arguments, exported, "\n".join(lines))


def verify(arguments: argparse.Namespace) -> int:
    options = {"model": arguments.model, "backend": arguments.backend}
    module = "verify"
    if isinstance(read_manifest(arguments.folder), DecoderManifest):
        module, options["image_tokenizer"] = "decoders.verify", arguments.image_tokenizer
    else:
        options |= {"vision_tower": arguments.vision_tower, "processor": arguments.processor}
    report = import_module(f"focus_export.{module}").verify(
        arguments.folder, arguments.images, **options
    )
    commands.report(arguments, report, str(report))
    return 0 if report.passed else 1


def describe(arguments: argparse.Namespace) -> None:
    from focus_export.describe import describe

    answers = describe(
        arguments.folder,
        arguments.image,
        arguments.prompt,
        max_new_tokens=arguments.max_new_tokens,
        model=arguments.model,
        backend=arguments.backend,
        **commands.masking_options(arguments),
    )
    commands.report(arguments, answers, str(answers))


def attention(arguments: argparse.Namespace) -> None:
    from focus_export.attention_ratio import compare_ratios

    ratios = compare_ratios(
        arguments.folder,
        [*map(Path, with_folders_listed(arguments.images))],
        arguments.out,
        Prompt(arguments.prompt, arguments.max_new_tokens),
        model=arguments.model,
        backend=arguments.backend,
        **commands.masking_options(arguments),
    )
    commands.report(arguments, ratios, str(ratios))


def analyze(arguments: argparse.Namespace) -> int:
    from focus_export.analyze import analyze

    analysis = analyze(**_options(arguments))
    commands.report(arguments, analysis, str(analysis))
    return 0 if analysis.phases else 1


def add_export_options(command: argparse.ArgumentParser, family: str) -> None:
    command.set_defaults(family=family)
    add = command.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="the engine folder to write")
    if family == ONNX:
        add("model", metavar="FILE", help="an fp32 vision transformer")
    else:
        add("--model", metavar="ID|DIR", help=f"default: {DEFAULT_MODELS[family]}")
    add(
        "--target",
        choices=("auto", *get_args(Target)),
        default="auto",
        help="default: the fastest that this machine runs",
    )
    add(
        "--precision",
        choices=("fp32", "fp16", "bf16", "int8", *(["int4"] if family in DECODERS else [])),
        help="default: half precision, or fp32 on a CPU that has no bf16",
    )
    (add_decoder_options if family in DECODERS else add_encoder_options)(command, family)
    add(
        "--no-verify", dest="verify", action="store_false", help="skip the check against the source"
    )


def add_encoder_options(command: argparse.ArgumentParser, family: str) -> None:
    add = command.add_argument
    commands.add_bundle(command, "take the recipe from this bundle, such as `analyze` makes")
    commands.add_selection(command)
    add("--source-layers", type=layer_range, metavar="A-B", help="where importance is measured")
    add("--focus-layers", type=layer_range, metavar="A-B", help="where tokens are hidden")
    add("--images", type=Path, metavar="DIR", help="photos to verify on, and to calibrate int8 on")
    add(
        "--max-tiles", type=positive, metavar="N", help="per image, overview included; 1: no tiling"
    )
    add("--max-pixels", type=positive, metavar="N", help="per image, for qwen2.5-vl")
    add("--max-batch", type=commands.batch_size, metavar="N", help="tiles in one run on a GPU")
    (add_onnx_options if family == ONNX else add_tower_option)(command)


def add_tower_option(command: argparse.ArgumentParser) -> None:
    about = "for shikra and llava's original layout, if it is not where config.json says"
    command.add_argument("--vision-tower", metavar="ID|DIR", help=about)


def add_onnx_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("for an ONNX file").add_argument
    add("--processor", metavar="ID|DIR", help="default: the preprocessor_config.json beside it")
    add("--mean", metavar="R,G,B", help="or resize to the graph's size, and subtract this")
    add("--std", metavar="R,G,B", help="then divide by this; both are for pixels from 0 to 1")
    add("--output", metavar="NAME", help="the output to use as embeddings (default: the first)")


def add_analyze_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("family", choices=(*ENCODERS, ONNX), metavar="FAMILY", help=", ".join((*ENCODERS, ONNX)))
    add("--images", type=Path, required=True, metavar="DIR", help="photos like those it will see")
    add("--model", metavar="ID|DIR|FILE", help="default: the family's")
    add("--out", type=Path, metavar="BUNDLE", help="default: FAMILY.bundle; plots go beside it")
    add("--show", type=Path, metavar="IMAGE", help="for the attention maps (default: the first)")
    add("--max-images", type=positive, metavar="N", help="default: 64, spread over the folder")
    add("--max-pixels", type=positive, metavar="N", help="for qwen2.5-vl (default: 409600)")
    commands.add_selection(command)
    add_tower_option(command)
    add_onnx_options(command)


def add_decoder_options(command: argparse.ArgumentParser, family: str) -> None:
    add = command.add_argument
    commands.add_bundle(command, "keep this bundle in the folder, as its default")
    if family != "llada":
        add("--image-tokenizer", metavar="ID|DIR", help="default: the published one")
        add("--max-pixels", type=positive, metavar="N", help="see less than the published size")
    add("--max-length", type=positive, metavar="N", help="tokens of an image, prompt and answer")
    add("--max-batch", type=commands.batch_size, metavar="N", help="sequences in one run on a GPU")


def add_source_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("folder", type=Path, metavar="DIR", help="the engine folder")
    command.add_argument("--model", metavar="ID|DIR", help="the source checkpoint, if it has moved")
    commands.add_backend(command)


def add_prompt_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("--prompt", default="Describe this image in detail.", metavar="TEXT")
    command.add_argument("--max-new-tokens", type=positive, default=128, metavar="N")
    commands.add_masking(command)


def main(argv: Sequence[str] | None = None) -> int:
    # transformers' remarks on other people's config files would bury our own messages.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    parser = argparse.ArgumentParser(
        prog="focus-export",
        description="Compile a vision encoder with focus masking, or a diffusion decoder with UVC.",
    )
    group = parser.add_subparsers(required=True, metavar="COMMAND")
    for family in DEFAULT_MODELS:
        parts = "decoder and tokenizers" if family in DECODERS else "vision encoder and projector"
        about = f"export a {family} checkpoint's {parts}"
        example = f"focus-export {family} --out engine/"
        add_export_options(commands.add_command(group, family, export, about, example), family)

    about = "apply focus masking to a vision transformer that is already ONNX"
    example = "focus-export onnx model.onnx --bundle onnx.bundle --out engine/"
    add_export_options(commands.add_command(group, ONNX, export, about, example), ONNX)

    about = "find an encoder's focus phase, and make a bundle of it"
    example = "focus-export analyze internvl --model OpenGVLab/InternVL2_5-26B --images photos/"
    add_analyze_options(commands.add_command(group, "analyze", analyze, about, example))

    about = "compare an engine folder with its source model"
    example = "focus-export verify engine/ photo.jpg"
    command = commands.add_command(group, "verify", verify, about, example)
    add_source_options(command)
    command.add_argument(
        "images", nargs="*", type=Path, metavar="IMAGE", help="default: a drawn one"
    )
    command.add_argument("--image-tokenizer", metavar="ID|DIR", help="a decoder's, if it has moved")
    command.add_argument("--processor", metavar="ID|DIR", help="an ONNX file's, if it has moved")
    add_tower_option(command)

    about = "make the bundle of shifts for a decoder"
    example = "focus-export calibrate engine/ --images coco/ --annotations a.json --out uvc.bundle"
    calibrate_command.add_options(
        commands.add_command(group, "calibrate", calibrate_command.calibrate, about, example)
    )

    about = "show the language model's answer with and without masking"
    example = 'focus-export describe engine/ photo.jpg --prompt "Is there a dog?"'
    command = commands.add_command(group, "describe", describe, about, example)
    add_source_options(command)
    command.add_argument("image", type=Path, metavar="IMAGE")
    add_prompt_options(command)

    about = "measure how much the language model attends to the image, with and without masking"
    example = "focus-export attention engine/ photos/ --out attention.png"
    command = commands.add_command(group, "attention", attention, about, example)
    add_source_options(command)
    command.add_argument("images", nargs="+", metavar="IMAGE", help="files, or folders of them")
    command.add_argument("--out", type=Path, required=True, metavar="FILE.png", help="the heat map")
    add_prompt_options(command)

    evaluate_commands.add_commands(group)
    score_commands.add_commands(group)
    return commands.run(parser, argv)
