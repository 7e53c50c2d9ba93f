"""`focus-export calibrate`, which needs no torch."""

import argparse
from pathlib import Path
from typing import get_args

from focus_calibration import calibrate as calibration
from focus_calibration.degradation import Degradation
from focus_runtime import FocusError, commands
from focus_runtime.bundle import ScaleName
from focus_runtime.summaries import bundle_summary

SCALES: tuple[ScaleName, ...] = get_args(ScaleName)
FOR_IMAGES = ("annotations", "scale", "degradation", "max_images", "seed", "records")


def calibrate(arguments: argparse.Namespace) -> None:
    given = {name: value for name, value in vars(arguments).items() if value is not None}
    source, foreign = ("images", SCALES) if arguments.images else ("clean", FOR_IMAGES)
    if stray := [name for name in foreign if name in given]:
        raise FocusError(f"--{stray[0].replace('_', '-')} does not go with --{source}.")
    options = {name: given[name] for name in ("heads", "strength", *FOR_IMAGES) if name in given}
    folder, out = arguments.folder, arguments.out
    if arguments.images:
        if scale := options.pop("scale", None):
            options["scales"] = SCALES if scale == "both" else [scale]
        bundle = calibration.calibrate_on_images(
            folder, arguments.images, out, backend=arguments.backend, **options
        )
    else:
        degraded = {name: given[name] for name in SCALES if name in given}
        bundle = calibration.calibrate_on_records(folder, arguments.clean, degraded, out, **options)
    assert bundle.uvc is not None
    picture = calibration.map_path(out)
    scales = {
        scale.name: {
            "pairs": scale.pairs,
            "heads": [(head.layer, head.head) for head in scale.heads],
            "best_auc": scale.best_auc,
            "chance": scale.chance,
            "separates": scale.separates,
        }
        for scale in bundle.uvc.scales
    }
    data = {"bundle": str(out), "map": str(picture), "data": bundle.data, "scales": scales}
    commands.report(arguments, data, f"Wrote {out} and {picture}\n{bundle_summary(bundle)}")


def add_options(command: argparse.ArgumentParser) -> None:
    add, positive = command.add_argument, commands.positive
    add("folder", type=Path, metavar="DIR", help="a decoder's engine folder")
    add("--out", type=Path, required=True, metavar="BUNDLE", help="the AUC map goes beside it")
    add("--heads", type=positive, metavar="K", help=f"per scale (default: {calibration.HEADS})")
    add("--strength", type=float, metavar="S", help=f"default: {calibration.STRENGTH:g}")
    source = command.add_mutually_exclusive_group(required=True).add_argument
    source("--images", type=Path, metavar="DIR", help="run the engine on these")
    source("--clean", type=Path, metavar="F.npy", help="or take records that were made elsewhere")
    commands.add_backend(command)

    add = command.add_argument_group("with --images").add_argument
    add("--annotations", type=Path, metavar="FILE", help="boxes in COCO's format")
    add("--scale", choices=(*SCALES, "both"), help="default: both, or global with no boxes")
    add("--degradation", choices=get_args(Degradation), help="default: blur")
    add("--max-images", type=positive, metavar="N", help=f"default: {calibration.MAX_IMAGES}")
    add("--seed", type=int, metavar="N", help="for the images, folds and noise (default: 0)")
    add("--records", type=Path, metavar="DIR", help="keep the activations, to fit again quickly")

    add = command.add_argument_group("with --clean").add_argument
    for name in SCALES:
        add(f"--{name}", type=Path, metavar="F.npy", help=f"degraded at the {name} scale")
