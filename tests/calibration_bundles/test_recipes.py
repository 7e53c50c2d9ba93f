import pytest

from focus_calibration import choose_recipe
from focus_runtime import FocusError
from focus_runtime.manifest import Recipe


def test_the_papers_recipe_and_changes_to_it():
    assert choose_recipe("llava", 24, 23) == Recipe((6, 10), (11, 17), 0.6)
    changed = choose_recipe("llava", 24, 23, focus_layers=(12, 22), ratio=0)
    assert changed == Recipe((6, 10), (12, 22), 0)


@pytest.mark.parametrize(
    ("depth", "changes", "message"),
    [
        (27, {}, "24 layers, and this one has 27"),
        (27, {"focus_layers": (12, 14)}, "focus-export analyze llava.*Or give both"),
        (24, {"focus_layers": (11, 23)}, "--focus-layers 11-23 is out of range.*0-22"),
        (24, {"source_layers": (10, 6)}, "--source-layers 10-6 is out of range"),
        (24, {"source_layers": (6, 11)}, "come after"),
        (24, {"ratio": 1.5}, "from 0 to 1"),
    ],
)
def test_refusals(depth, changes, message):
    with pytest.raises(FocusError, match=message):
        choose_recipe("llava", depth, depth - 1, **changes)


def test_value_mean_has_a_ratio_of_its_own():
    mean = choose_recipe("qwen2.5-vl", 32, 32, strategy="value-mean")
    assert mean == Recipe((11, 16), (17, 26), 0.25, "value-mean")
    assert choose_recipe("qwen2.5-vl", 32, 32, base=mean, strategy="topk").ratio == 0.65


def test_a_family_with_no_recipe_is_sent_to_analyze():
    with pytest.raises(FocusError, match=r"no built-in recipe.*focus-export analyze onnx"):
        choose_recipe("onnx", 24, 24)
