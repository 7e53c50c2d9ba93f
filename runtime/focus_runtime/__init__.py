"""Run engine folders. Needs neither torch nor transformers."""

import os

from focus_runtime.decoding.decoder import Answer, Decoder
from focus_runtime.encoder import Encoder, Result
from focus_runtime.engine import Engine, load
from focus_runtime.errors import BatchError, FocusError, ImageError, MismatchError, UnavailableError
from focus_runtime.pieces import Embeddings, Text

# ONNX Runtime reads this when it is first imported, which nothing above has done.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = [
    "Answer",
    "BatchError",
    "Decoder",
    "Embeddings",
    "Encoder",
    "Engine",
    "FocusError",
    "ImageError",
    "MismatchError",
    "Result",
    "Text",
    "UnavailableError",
    "load",
]
