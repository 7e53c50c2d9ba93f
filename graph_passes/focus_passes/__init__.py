"""ONNX-to-ONNX rewrites. Each pass is one function in one file, and edits its model in place."""

from focus_passes.dead_layers import drop_dead_layers
from focus_passes.dpp_graph import dpp_graph
from focus_passes.editing import PassError
from focus_passes.fast_gelu import gelu_as_sigmoid
from focus_passes.gather_keys import gather_keys
from focus_passes.layers import find_layers
from focus_passes.lower_opset import lower_opset
from focus_passes.mask_input import add_mask_input
from focus_passes.precision import set_precision
from focus_passes.ranges import tap_ranges
from focus_passes.simplify import simplify
from focus_passes.split import split_stages
from focus_passes.taps import tap_features, tap_importance, tap_total

__all__ = [
    "PassError",
    "add_mask_input",
    "dpp_graph",
    "drop_dead_layers",
    "find_layers",
    "gather_keys",
    "gelu_as_sigmoid",
    "lower_opset",
    "set_precision",
    "simplify",
    "split_stages",
    "tap_features",
    "tap_importance",
    "tap_ranges",
    "tap_total",
]
