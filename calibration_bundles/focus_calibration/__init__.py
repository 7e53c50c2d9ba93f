"""The settings of the methods for a checkpoint."""

from focus_calibration.recipes import RECIPES, choose_recipe

__all__ = ["RECIPES", "choose_recipe"]
