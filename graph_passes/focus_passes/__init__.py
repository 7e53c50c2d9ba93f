"""ONNX-to-ONNX rewrites. Each pass is one function in one file, and edits its model in place."""

from focus_passes.activation_tap import tap_activations
from focus_passes.dead_layers import drop_dead_layers
from focus_passes.dpp_graph import dpp_graph
from focus_passes.editing import PassError
from focus_passes.fast_gelu import gelu_as_sigmoid
from focus_passes.fixed_shapes import fix_shapes, free_batch
from focus_passes.gather_keys import gather_keys
from focus_passes.guidance import add_guidance
from focus_passes.half_emulation import emulate_half
from focus_passes.integer_weights import integer_weights, rounded_weights
from focus_passes.layers import find_layers
from focus_passes.lower_opset import lower_opset
from focus_passes.mask_input import add_mask_input
from focus_passes.mean_values import mean_values
from focus_passes.narrow_weights import narrow_weights
from focus_passes.pieces import cut_into_pieces
from focus_passes.pixels_input import take_pixels
from focus_passes.precision import set_precision
from focus_passes.prompt_cache import add_prompt_cache
from focus_passes.prune_rows import prune_rows
from focus_passes.query_loop import loop_over_queries
from focus_passes.ranges import tap_ranges
from focus_passes.recognize_attention import recognize_attention
from focus_passes.sampler_graph import sampler_graph
from focus_passes.selection_input import add_selection_input
from focus_passes.shift_input import add_shift_input
from focus_passes.simplify import simplify
from focus_passes.smoothing import smooth, tap_channels
from focus_passes.split import split_stages
from focus_passes.streaming import Streamed
from focus_passes.taps import tap_attention, tap_features, tap_importance, tap_total
from focus_passes.windows import attend_in_windows

__all__ = [
    "PassError",
    "Streamed",
    "add_guidance",
    "add_mask_input",
    "add_prompt_cache",
    "add_selection_input",
    "add_shift_input",
    "attend_in_windows",
    "cut_into_pieces",
    "dpp_graph",
    "drop_dead_layers",
    "emulate_half",
    "find_layers",
    "fix_shapes",
    "free_batch",
    "gather_keys",
    "gelu_as_sigmoid",
    "integer_weights",
    "loop_over_queries",
    "lower_opset",
    "mean_values",
    "narrow_weights",
    "prune_rows",
    "recognize_attention",
    "rounded_weights",
    "sampler_graph",
    "set_precision",
    "simplify",
    "smooth",
    "split_stages",
    "take_pixels",
    "tap_activations",
    "tap_attention",
    "tap_channels",
    "tap_features",
    "tap_importance",
    "tap_ranges",
    "tap_total",
]
