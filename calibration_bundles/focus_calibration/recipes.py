"""Built-in recipes, and the rules that any recipe has to meet."""

from dataclasses import dataclass

from focus_runtime import FocusError
from focus_runtime.manifest import Recipe
from focus_runtime.selection import check_ratio

Layers = tuple[int, int]


@dataclass(frozen=True)
class BuiltIn:
    depth: int  # of the encoder that the recipe is for
    recipe: Recipe


RECIPES = {
    # From the Focus Matters paper.
    "llava": BuiltIn(24, Recipe(source_layers=(6, 10), focus_layers=(11, 17), ratio=0.6)),
    # Provisional: the paper has no SmolVLM, and this has shown no measurable benefit.
    "smolvlm": BuiltIn(12, Recipe(source_layers=(2, 6), focus_layers=(7, 10), ratio=0.35)),
}


def choose_recipe(
    family: str,
    depth: int,
    live_depth: int,
    *,
    base: Recipe | None = None,
    source_layers: Layers | None = None,
    focus_layers: Layers | None = None,
    ratio: float | None = None,
) -> Recipe:
    """`base`, or the built-in recipe, with changes. Only `live_depth` layers reach the output."""
    built_in = RECIPES[family]
    if not base and depth != built_in.depth and not (source_layers and focus_layers):
        raise FocusError(
            f"The built-in {family} recipe is for an encoder of {built_in.depth} layers, and this "
            f"one has {depth}. Give both --source-layers and --focus-layers."
        )
    base = base or built_in.recipe
    source = source_layers or base.source_layers
    focus = focus_layers or base.focus_layers
    ratio = base.ratio if ratio is None else ratio
    check_ratio(ratio)
    for option, (first, last) in (("--source-layers", source), ("--focus-layers", focus)):
        if not 0 <= first <= last < live_depth:
            raise FocusError(
                f"{option} {first}-{last} is out of range: give FIRST-LAST within "
                f"0-{live_depth - 1}, the layers that reach this encoder's output."
            )
    if focus[0] <= source[1]:
        raise FocusError(
            f"The focus layers start at {focus[0]}, but the mask is known only after source layer "
            f"{source[1]}. Give --focus-layers that come after --source-layers."
        )
    return Recipe(source, focus, float(ratio))
