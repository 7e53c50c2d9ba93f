"""What an encoder's source gives for an image, laid out as an engine's result is."""

import functools
from types import SimpleNamespace

import numpy as np
import torch
import transformers

from focus_export import reference
from focus_export.opening import source_of
from focus_runtime.comparison import distance
from focus_runtime.manifest import read_manifest
from focus_runtime.masking import masking_for


@functools.cache
def _opened(folder):
    """The whole model as transformers itself loads it, where it can."""
    manifest = read_manifest(folder)
    source = source_of(manifest, None)
    processor = source.image_processor(manifest.most_tiles, manifest.max_pixels)
    if not source.layout.has_language_model:
        return source.family, source.load().model, processor
    whole = transformers.AutoModelForImageTextToText.from_pretrained(
        source.model, dtype=torch.float32
    )
    return source.family, whole.model, processor


def source_results(folder, image, keep=None, **options):
    family, model, processor = _opened(folder)
    recipe = read_manifest(folder).recipe
    masking = masking_for(recipe, **options)
    tiles = family.inputs(processor(images=[image], return_tensors="pt"))
    selections = [None] * len(tiles) if keep is None else torch.tensor(keep)
    masked = [
        reference.encode_masked(family, model, tile, recipe, masking, selected)
        for tile, selected in zip(tiles, selections, strict=True)
    ]
    return SimpleNamespace(
        stock=np.stack([reference.encode_stock(family, model, tile) for tile in tiles]),
        inputs=tiles,
        **{name: np.stack([vars(tile)[name] for tile in masked]) for name in vars(masked[0])},
    )


def apart(result, expected):
    """The worst tile's distance."""
    return distance(result.embeddings.reshape(expected.shape), expected)


def assert_equals_the_source(engine, folder, image, **options):
    source, ours = source_results(folder, image, **options), engine.encode(image, **options)
    assert np.array_equal(ours.keep, source.keep)
    assert apart(ours, source.embeddings).relative_error <= 1e-4
    assert apart(ours, source.stock).relative_error > 0.01  # so the check above can fail
    assert apart(engine.encode(image, ratio=0), source.stock).relative_error <= 1e-4
    return ours, source
