"""`focus-export evaluate` and `tune`. Only a local language model needs torch."""

import argparse
from pathlib import Path
from typing import Any

from focus_calibration.evaluation import evaluate as evaluation
from focus_calibration.evaluation.answerer import Answerer
from focus_calibration.evaluation.decoder_answerer import DecoderAnswerer
from focus_calibration.tuning import candidates
from focus_calibration.tuning.decoder import tunable_decoder
from focus_calibration.tuning.tune import MAX_RECALL_LOSS, MINUTES, Data, Tunable, Tuner
from focus_export import benchmark_options
from focus_runtime import Decoder, FocusError, commands, load
from focus_runtime.bundle import Bundle, Uvc, check_strength, fitting_bundle
from focus_runtime.commands import positive
from focus_runtime.decoding.display import printable
from focus_runtime.decoding.unmasking import Settings
from focus_runtime.folder import Folder, open_folder
from focus_runtime.manifest import BUNDLE, DecoderManifest, EncoderManifest, Recipe
from focus_runtime.masking import masking_for
from focus_runtime.serving import options as serving

SAMPLING = ("steps", "block", "refresh", "threshold")
FOR_DECODERS = (*SAMPLING, "strength", "heads", "strengths")
CHOICES = ("focus_layers", "ratios", "strategies")
FOR_ENCODERS = (*commands.MASKING, *serving.NAMES, *CHOICES, "model", "batch")
TUNING = ("synonyms", "captions", "prompt", "minutes", "max_recall_loss", "max_new_tokens", "seed")


def evaluate(arguments: argparse.Namespace) -> int:
    folder, asked = _open(arguments), benchmark_options.to_ask(arguments)
    open_model = _encoder if isinstance(folder.manifest, EncoderManifest) else _decoder
    result = evaluation.evaluate(
        asked.benchmark,
        asked.images,
        lambda: open_model(folder, arguments),
        arguments.out or Path(f"{arguments.benchmark}-evaluation"),
        max_tokens=arguments.max_new_tokens,
        suffix=getattr(arguments, "suffix", ""),
        extras=asked.extras,
    )
    commands.report(arguments, result.data(), printable(str(result)))
    return int(bool(result.failures))


def tune(arguments: argparse.Namespace) -> int:
    folder = _open(arguments)
    tuner = Tuner(
        arguments.images, arguments.annotations, arguments.out, **commands.given(arguments, TUNING)
    )
    if isinstance(folder.manifest, EncoderManifest):
        result = tuner.run(_tunable_encoder(folder, arguments))
    else:
        engine = load(folder, arguments.backend, arguments.bundle)
        result = tuner.run(
            tunable_decoder(tuner, engine, **commands.given(arguments, FOR_DECODERS))
        )
    use = (
        "Export with it as --bundle."
        if isinstance(folder.manifest, EncoderManifest)
        else "Use it as --bundle."
    )
    commands.report(arguments, result.data(), f"{result}\n{use}" if result.bundle else str(result))
    return 0 if result.bundle else 1


def _open(arguments: argparse.Namespace) -> Folder[Any]:
    folder = open_folder(arguments.folder)
    manifest = folder.manifest
    is_decoder = isinstance(manifest, DecoderManifest)
    if stray := commands.given(arguments, FOR_ENCODERS if is_decoder else FOR_DECODERS):
        kind = "an encoder" if is_decoder else "a decoder"
        raise FocusError(
            f"--{min(stray).replace('_', '-')} is for {kind}, and {folder.path} is not one."
        )
    if is_decoder:
        Settings(**commands.given(arguments, SAMPLING)).check_fits(manifest)
        if manifest.image_tokenizer is None:
            raise FocusError(f"{manifest.family} reads no images, which the benchmarks ask about.")
    return folder


def _recipe(folder: Folder[EncoderManifest], bundle: Path | None) -> Recipe:
    return (
        fitting_bundle(bundle, folder.manifest).require_recipe()
        if bundle
        else folder.manifest.recipe
    )


def _encoder(
    folder: Folder[EncoderManifest], arguments: argparse.Namespace
) -> tuple[Answerer[Any], Any]:
    options = commands.masking_options(arguments)
    masking = masking_for(_recipe(folder, arguments.bundle), **options)
    if masking.strategy == "none" or not masking.ratio:
        raise FocusError(
            "This recipe hides no tokens, so on is as off. Give --strategy and --ratio."
        )
    if arguments.endpoint is not None:
        return _served(folder, arguments)
    if stray := commands.given(arguments, serving.NAMES):
        raise FocusError(f"--{min(stray).replace('_', '-')} is for a server. Give --endpoint too.")
    from focus_export.answerers import EngineAnswerer
    from focus_export.language_model import LanguageModel

    language, engine = (
        LanguageModel(folder, arguments.model),
        load(folder, arguments.backend, arguments.bundle),
    )
    return EngineAnswerer(engine, language, arguments.batch), engine.masking(**options)


def _served(
    folder: Folder[EncoderManifest], arguments: argparse.Namespace
) -> tuple[Answerer[Any], Any]:
    from focus_calibration.evaluation.served_answerer import ServedAnswerer

    if arguments.model is not None:
        raise FocusError("With --endpoint no checkpoint is read. For --model, use --served-model.")
    endpoint = serving.open_endpoint(arguments, folder.manifest)
    engine = load(folder, arguments.backend, arguments.bundle)
    masking = engine.masking(**commands.masking_options(arguments))
    return ServedAnswerer(engine, endpoint, arguments.batch), masking


def _decoder(
    folder: Folder[DecoderManifest], arguments: argparse.Namespace
) -> tuple[Answerer[Any], Any]:
    if not (arguments.bundle or BUNDLE in folder.manifest.files) or arguments.strength == 0:
        raise FocusError(
            "With no shifts there is nothing to compare. Give --bundle one that `focus-export "
            "calibrate` made, and a strength other than 0."
        )
    engine: Decoder = load(folder, arguments.backend, arguments.bundle)
    assert engine.uvc is not None
    uvc = Uvc(check_strength(arguments.strength or engine.uvc.strength), engine.uvc.scales)
    return DecoderAnswerer(engine, **commands.given(arguments, SAMPLING)), uvc


def _tunable_encoder(
    folder: Folder[EncoderManifest], arguments: argparse.Namespace
) -> Tunable[Recipe]:
    from focus_export.answerers import VariantAnswerer
    from focus_export.language_model import LanguageModel

    manifest, language = folder.manifest, LanguageModel(folder, arguments.model)
    choices = commands.given(arguments, CHOICES)
    recipes = candidates.recipes(
        _recipe(folder, arguments.bundle), language.checkpoint.geometry.live_depth, **choices
    )

    def bundle(recipe: Recipe, data: Data) -> Bundle:
        return Bundle(
            family=manifest.family,
            source=manifest.source,
            data={"recipe": "tuned", **data},
            recipe=recipe,
        )

    return Tunable(VariantAnswerer(manifest, language, arguments.batch), recipes, bundle)


def _add_model_options(command: argparse.ArgumentParser) -> tuple[Any, Any]:
    """Returns the groups for an encoder and for a decoder."""
    add = command.add_argument
    about = "default: 512 for a description, 128 from a decoder, and 32 for yes or no"
    add("--max-new-tokens", type=positive, metavar="N", help=about)
    add("--seed", type=commands.whole, default=0, metavar="N", help="for the choice of images")
    commands.add_bundle(command, "in place of the folder's own")
    commands.add_backend(command)
    encoder, decoder = (command.add_argument_group(f"for {x}") for x in ("an encoder", "a decoder"))
    add = encoder.add_argument
    add("--model", metavar="ID|DIR", help="the source checkpoint, if it has moved")
    add("--batch", type=positive, metavar="N", help="answers to make together (default: 32)")
    commands.add_pace(decoder.add_argument)
    return encoder, decoder


def add_commands(group: Any) -> None:
    about = "measure hallucination with the method on and off"
    example = "focus-export evaluate engine/ pope --images val2017/ --annotations instances.json"
    parent = commands.add_group(group, "evaluate", about, example)
    parent.add_argument("folder", type=Path, metavar="DIR", help="the engine folder")
    benchmarks = parent.add_subparsers(required=True, dest="benchmark", metavar="BENCHMARK")
    for name, about in benchmark_options.ABOUT.items():
        images = "" if name == "mme" else " --images photos/"
        example = f"focus-export evaluate engine/ {name}{images} {benchmark_options.EXAMPLES[name]}"
        command = commands.add_command(benchmarks, name, evaluate, about, example)
        add = command.add_argument
        add(
            "--images",
            type=Path,
            required=bool(images),
            metavar="DIR",
            help=None if images else "default: --questions",
        )
        benchmark_options.add_files(command, name, asking=True)
        add("--out", type=Path, metavar="DIR", help=f"default: {name}-evaluation")
        add(
            "--max-images",
            type=positive,
            metavar="N",
            help="default: 500 of COCO's format, or else all",
        )
        if name != "chair":
            add("--suffix", default="", metavar="TEXT", help="to follow each yes-or-no question")
        encoder, decoder = _add_model_options(command)
        commands.add_masking(encoder)
        serving.add_endpoint(encoder)
        decoder.add_argument("--strength", type=float, metavar="S", help="default: the bundle's")

    about = "search for the settings that lower hallucination most, and make a bundle of them"
    example = "focus-export tune engine/ --images coco/ --annotations a.json --out tuned.bundle"
    command = commands.add_command(group, "tune", tune, about, example)
    add = command.add_argument
    add("folder", type=Path, metavar="DIR", help="the engine folder")
    add("--images", type=Path, required=True, metavar="DIR", help="half are held out")
    benchmark_options.add_chair_files(add, needs_synonyms=False, asking=True)
    add("--out", type=Path, required=True, metavar="BUNDLE", help="the answers go beside it")
    add("--minutes", type=float, metavar="M", help=f"the time budget (default: {MINUTES:g})")
    add("--max-recall-loss", type=float, metavar="SHARE", help=f"default: {MAX_RECALL_LOSS}")
    encoder, decoder = (each.add_argument for each in _add_model_options(command))
    encoder("--focus-layers", type=commands.layer_range, nargs="+", metavar="A-B", help="to try")
    encoder("--ratios", type=float, nargs="+", metavar="R", help="to try")
    encoder("--strategies", choices=candidates.STRATEGIES, nargs="+", help="to try")
    decoder("--heads", type=positive, nargs="+", metavar="K", help="to try")
    decoder("--strengths", type=float, nargs="+", metavar="S", help="to try")
