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
        (27, {"focus_layers": (12, 14)}, "Give both"),
        (24, {"focus_layers": (11, 23)}, "--focus-layers 11-23 is out of range.*0-22"),
        (24, {"source_layers": (10, 6)}, "--source-layers 10-6 is out of range"),
        (24, {"source_layers": (6, 11)}, "come after"),
        (24, {"ratio": 1.5}, "from 0 to 1"),
    ],
)
def test_refusals(depth, changes, message):
    with pytest.raises(FocusError, match=message):
        choose_recipe("llava", depth, depth - 1, **changes)
