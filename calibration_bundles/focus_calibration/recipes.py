"""Built-in recipes, and the rules that any recipe has to meet."""

from dataclasses import dataclass

from focus_runtime import FocusError
from focus_runtime.manifest import Recipe, Strategy
from focus_runtime.masking import Masking

Layers = tuple[int, int]


@dataclass(frozen=True)
class BuiltIn:
    depth: int  # of the encoder that the recipe is for
    recipe: Recipe
    caveat: str = ""  # of one that is not the paper's


RECIPES = {
    # From the Focus Matters paper. Qwen's and InternVL's source layers are from its authors' code.
    "llava": BuiltIn(24, Recipe(source_layers=(6, 10), focus_layers=(11, 17), ratio=0.6)),
    "shikra": BuiltIn(24, Recipe(source_layers=(6, 10), focus_layers=(11, 17), ratio=0.35)),
    "qwen2.5-vl": BuiltIn(32, Recipe(source_layers=(11, 16), focus_layers=(17, 26), ratio=0.65)),
    "internvl": BuiltIn(24, Recipe(source_layers=(6, 8), focus_layers=(9, 15), ratio=0.4)),
    # The paper has no SmolVLM. This is the best that `tune` found: see docs/results.md.
    "smolvlm": BuiltIn(
        12,
        Recipe(source_layers=(0, 2), focus_layers=(3, 6), ratio=0.5),
        "On COCO, this recipe made no measurable difference to SmolVLM-256M. Measure it on your "
        "own images with `focus-export evaluate`.",
    ),
}
MILDEST_RATIO = 0.35  # of the paper's, for a family that has none
VALUE_MEAN_RATIO = 0.25


def default_ratio(family: str, strategy: Strategy) -> float:
    if strategy == "value-mean":
        return VALUE_MEAN_RATIO
    is_the_papers = family in RECIPES and not RECIPES[family].caveat
    return RECIPES[family].recipe.ratio if is_the_papers else MILDEST_RATIO


def choose_recipe(
    family: str,
    depth: int,
    live_depth: int,
    *,
    base: Recipe | None = None,
    source_layers: Layers | None = None,
    focus_layers: Layers | None = None,
    strategy: Strategy | None = None,
    ratio: float | None = None,
) -> Recipe:
    """`base`, or the built-in recipe, with changes. Only `live_depth` layers reach the output."""
    built_in = RECIPES.get(family)
    if not base and built_in and built_in.depth == depth:
        base = built_in.recipe
    source = source_layers or (base and base.source_layers)
    focus = focus_layers or (base and base.focus_layers)
    if not source or not focus:
        cause = (
            f"The built-in {family} recipe is for an encoder of {built_in.depth} layers, and this "
            f"one has {depth}."
            if built_in
            else f"There is no built-in recipe for this encoder of {depth} layers."
        )
        raise FocusError(
            f"{cause} Run `focus-export analyze {family} --model MODEL --images DIR`, and export "
            "with its --bundle. Or give both --source-layers and --focus-layers."
        )
    strategy = strategy or (base.strategy if base else "dpp")
    if ratio is None:
        carries_over = base and base.averages_values == (strategy == "value-mean")
        ratio = base.ratio if base and carries_over else default_ratio(family, strategy)
    Masking(strategy, ratio)  # checks both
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
    return Recipe(source, focus, float(ratio), strategy)
