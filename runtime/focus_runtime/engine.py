"""Load an engine folder of either pipeline."""

import logging
import os
from typing import Any

from focus_runtime.backends import open_backend
from focus_runtime.bundle import Bundle, fitting_bundle
from focus_runtime.decoding.decoder import Decoder
from focus_runtime.encoder import Encoder
from focus_runtime.folder import Folder, open_folder
from focus_runtime.manifest import BUNDLE, DecoderManifest

log = logging.getLogger(__name__)

Engine = Encoder | Decoder


def load(
    folder: str | os.PathLike[str] | Folder[Any],
    backend: str = "auto",
    bundle: Bundle | str | os.PathLike[str] | None = None,
) -> Any:
    """An `Encoder` or a `Decoder`, with its files checked, and proven on this backend and device.

    `backend` is auto, tensorrt, cuda, torch, cpu, openvino or onnxruntime. `auto` takes the first
    that this machine has, and `cpu` the faster of the last two. `bundle` replaces the folder's own.
    """
    opened = folder if isinstance(folder, Folder) else open_folder(folder)
    manifest = opened.manifest
    if bundle is None and isinstance(manifest, DecoderManifest) and BUNDLE in manifest.files:
        bundle = opened.path / BUNDLE  # an encoder's recipe is in its manifest
    fitting = None if bundle is None else fitting_bundle(bundle, manifest)
    running = open_backend(opened, backend)
    log.info("Running on %s", running.description)
    if isinstance(manifest, DecoderManifest):
        return Decoder(opened, running, fitting)
    return Encoder(manifest, running, fitting)
