"""What the methods need for a checkpoint: encoders' recipes, and decoders' shifts."""

from focus_calibration.recipes import RECIPES, choose_recipe

__all__ = ["RECIPES", "choose_recipe"]
