"""The options by which a command names a server."""

import argparse
import math
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from focus_runtime.manifest import EncoderManifest

if TYPE_CHECKING:
    from focus_runtime.serving.endpoint import Endpoint

NAMES = ("endpoint", "served_model", "timeout")
TIMEOUT = 300


def add_endpoint(parser: Any) -> None:
    add = parser.add_argument
    about = "a vLLM server with --enable-mm-embeds. Any key is read from VLLM_API_KEY."
    add("--endpoint", metavar="URL", help=about)
    add("--served-model", metavar="NAME", help="default: the one that the server has")
    about = f"for each whole request (default: {TIMEOUT})"
    add("--timeout", type=_seconds, metavar="SECONDS", help=about)


def open_endpoint(arguments: argparse.Namespace, manifest: EncoderManifest) -> "Endpoint":
    from focus_runtime.serving.endpoint import Endpoint  # other commands need no HTTP library

    endpoint = Endpoint(arguments.endpoint, arguments.timeout or TIMEOUT, arguments.served_model)
    endpoint.warn_unless_serving(manifest.source.model)
    return endpoint


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"give seconds above 0, not {text!r}")
