import numpy as np
from PIL import Image


def picture(width=200, height=150, seed=0):
    """Coloured blotches with fine grain."""
    random = np.random.default_rng(seed)
    coarse = Image.fromarray(random.integers(0, 256, (9, 9, 3), np.uint8)).resize((width, height))
    grain = Image.fromarray(random.integers(0, 256, (height, width, 3), np.uint8))
    return Image.blend(coarse, grain, 0.3)


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def assert_same_result(ours, theirs):
    assert ours.grid == theirs.grid and np.array_equal(ours.keep, theirs.keep)
    assert ours.embeddings.shape == theirs.embeddings.shape
    assert relative_error(ours.embeddings, theirs.embeddings) <= 1e-5
