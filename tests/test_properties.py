"""What holds for any input, on seeded random ones."""

import numpy as np
import pytest

import focus_passes as passes
from focus_runtime import load
from focus_runtime.backends.base import Ports
from focus_runtime.preprocessing import Area
from tests.graph_passes import test_passes as small
from tests.runtime.test_preprocessing import CASES, compare
from tests.runtime.test_selection import expected_slots, problem, select_on_cpu, select_with_kernel
from tests.support.pictures import picture


def sizes(random, count, most):
    return np.exp(random.uniform(0, np.log(most), (count, 2))).astype(int).tolist()


@pytest.mark.parametrize("seed", range(12))
def test_selection(driver, seed):
    random = np.random.default_rng(seed)
    ((tokens, width),) = sizes(random, 1, 200)
    count = int(random.integers(1, tokens + 1))
    importance, features = problem(1, tokens, width, seed)
    features[0, random.integers(tokens, size=tokens // 8)] = features[0, 0]  # copies of one token
    (picks,) = expected_slots(importance, features, count, False)
    order = random.permutation(tokens)
    for select in (select_on_cpu, select_with_kernel):
        assert select(importance, features, count, False) == [picks]
        assert len(set(picks)) == count and picks[0] == importance.argmax()
        assert select(importance, features, (count + 1) // 2, False) == [picks[: (count + 1) // 2]]
        assert select(4 * importance, features / 8, count, False) == [picks]
        (shuffled,) = select(importance[:, order], features[:, order], count, False)
        assert order[shuffled].tolist() == picks


@pytest.mark.parametrize("seed", range(12))
def test_any_layers_and_mask_through_any_of_the_passes(seed):
    random = np.random.default_rng(seed)
    cut = int(random.integers(small.DEPTH - 1))
    source = list(range(random.integers(cut + 1), cut + 1))
    focus = sorted(
        random.choice(
            range(cut + 1, small.DEPTH), random.integers(1, small.DEPTH - cut), False
        ).tolist()
    )
    slots = np.int32([random.permutation(small.TOKENS)[:5] for _ in small.PIXELS])
    slots[:, 1:][random.random((3, 4)) < 0.3] = -1
    keep = np.array([np.isin(range(small.TOKENS), row) for row in slots])

    model, layers = small.masked(source, focus)
    feeds = small.HIDING | {"slots": slots}
    if random.random() < 0.5:
        passes.gather_keys(model, layers)
        feeds["keys"] = slots
    if random.random() < 0.5:
        passes.gelu_as_sigmoid(model)
    passes.lower_opset(model)
    ports = (
        Ports(("pixels",), ("features", "importance")),
        Ports(("features", *feeds), ("embeddings",)),
    )
    first, second = passes.split_stages(model, ports)
    tapped = small.run(first, pixels=small.PIXELS)
    attentions, outputs = small.in_numpy(keep, focus)
    small.close(
        tapped["importance"], np.mean([attentions[n] for n in source], axis=(0, 2)).sum(axis=1)
    )
    small.close(small.run(second, features=tapped["features"], **feeds)["embeddings"], -outputs[-1])


@pytest.mark.parametrize("case", CASES)
def test_pixels_of_any_size_are_transformers(case):
    random = np.random.default_rng(list(CASES).index(case))
    for width, height in sizes(random, 4, 1500):
        is_sliver = max(width, height) > 100 * min(width, height)
        assert compare(case, picture(width, height)) <= is_sliver, (width, height)


@pytest.mark.parametrize("seed", range(4))
def test_any_size_is_scaled_to_whole_patches_within_the_engines_limits(seed):
    random = np.random.default_rng(seed)
    area = Area(28, 3136, int(random.integers(3136, 4_000_000)))
    limits = area.largest_sizes()
    for size in sizes(random, 500, 100_000):
        short, long = sorted(area.size_for(tuple(size)))
        assert short % 28 == long % 28 == 0 < short
        assert any(short == least and long <= most for most, least in limits), size


def test_a_ratio_only_ever_hides_more(exported):
    engine, random = load(exported("llava"), "onnxruntime"), np.random.default_rng(0)
    for seed, size in enumerate(sizes(random, 6, 400)):
        image = picture(*size, seed)
        masks = np.array(
            [engine.encode(image, ratio=round(x, 3)).keep for x in np.sort(random.random(4))]
        )
        assert (masks[:-1] >= masks[1:]).all()
