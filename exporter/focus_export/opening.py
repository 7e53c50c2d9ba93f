"""Open an encoder's source, from a command's arguments or from an engine folder's manifest."""

from focus_export.checkpoint import Checkpoint
from focus_export.families import DEFAULT_MODELS, ONNX, get_family
from focus_export.onnx_file import OnnxFile
from focus_export.repository import located
from focus_export.sources import EncoderSource
from focus_runtime import FocusError
from focus_runtime.manifest import EncoderManifest


def open_source(
    family: str, model: str | None, revision: str | None = None, **options: str | None
) -> EncoderSource:
    """`options` are those of `Checkpoint`, or of `OnnxFile`."""
    given = {name: value for name, value in options.items() if value is not None}
    if stray := given.keys() - (OnnxFile.OPTIONS if family == ONNX else Checkpoint.OPTIONS):
        raise FocusError(f"--{min(stray).replace('_', '-')} does not go with {family}.")
    if family != ONNX:
        return Checkpoint(get_family(family), model or DEFAULT_MODELS[family], revision, **given)
    if model is None:
        raise FocusError("Give --model the ONNX file.")
    return OnnxFile(model, **given)


def source_of(manifest: EncoderManifest, model: str | None, **moved: str | None) -> EncoderSource:
    """What a folder was exported from. `model` and the options in `moved` say where it is now."""
    options = manifest.source.options | {name: place for name, place in moved.items() if place}
    return open_source(manifest.family, *located(manifest.source, model), **options)
