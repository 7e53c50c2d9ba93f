"""The search, with a scripted model whose best setting is known, and a scripted clock."""

import time
from collections import Counter
from pathlib import Path

import pytest

from focus_calibration.tuning import candidates
from focus_calibration.tuning.tune import Tunable, Tuner
from focus_runtime.bundle import Bundle, read_bundle
from focus_runtime.manifest import Recipe, Source
from tests.support.benchmarks import Scripted, write_coco

OUT, OWN = Path("tuned.bundle"), Recipe((2, 6), (7, 10), 0.35)
RECIPES = candidates.recipes(OWN, 12)[:12]


@pytest.fixture
def tune(command, monkeypatch):
    """Each caption takes a second."""
    write_coco([["dog"]] * 80, photos=True)
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])

    def run(script, **options):
        def timed(number, method, _):
            now[0] += 1
            return script(number, method)

        def bundle(recipe, data):
            return Bundle(family="x", source=Source("x", None, "x"), data=data, recipe=recipe)

        tuner = Tuner(
            Path("photos"), Path("objects.json"), OUT, synonyms=Path("synonyms.txt"), **options
        )
        searched = {int(path.stem) for path in tuner.searched}
        run.searched, run.model, start = searched, Scripted(timed), now[0]
        result = tuner.run(Tunable(run.model, RECIPES, bundle))
        run.seconds = now[0] - start
        return result

    return run


def with_a_winner(number, method):
    """One setting halves the hallucination. Another ends it, but by naming nothing."""
    if method == RECIPES[1]:
        return "A photo."
    return "A dog." if method == RECIPES[5] and number % 2 else "A dog and a bus."


def test_it_finds_the_best_within_the_bound_and_the_budget(tune):
    result = tune(with_a_winner, minutes=7)
    bundle = read_bundle(OUT)
    assert bundle.recipe == RECIPES[5] and "beats the unmodified model" in result.verdict
    assert bundle.data["held out"] == 40 and 300 < tune.seconds <= 420
    assert len(set(tune.model.asked)) == len(tune.model.asked) < 13 * 40 + 80
    assert {x for n, x, _ in tune.model.asked if n not in tune.searched} == {None, RECIPES[5]}

    assert tune(with_a_winner, minutes=7).data() == result.data() and not tune.model.asked
    tune(with_a_winner, minutes=7, max_recall_loss=1)
    assert read_bundle(OUT).recipe == RECIPES[1]


def test_a_winner_by_luck_is_not_confirmed(tune):
    result = tune(
        lambda n, x: "A dog." if x == RECIPES[2] and n in tune.searched else "A dog, a bus."
    )
    assert result.best == str(RECIPES[2]) and result.bundle is None and not OUT.exists()
    assert (
        result.verdict.startswith("Nothing beats the unmodified model")
        and "held-out" in result.verdict
    )


def test_recall_is_bounded_on_the_held_out_images_too(tune):
    result = tune(
        lambda n, x: "A dog, a bus." if not x else "A dog." if n in tune.searched else "No."
    )
    assert "loses more than 3 points of recall" in result.verdict and not OUT.exists()


def test_it_says_when_nothing_helps_or_time_runs_out(tune):
    assert "No finalist" in tune(lambda *_: "A dog and a bus.").verdict
    assert "--minutes" in tune(with_a_winner, minutes=0.1, seed=1, prompt="Describe.").verdict
    assert tune.seconds <= 6 and not OUT.exists()


def test_the_first_candidates_cover_every_choice():
    assert RECIPES[0] == OWN and len(set(RECIPES)) == 12
    assert set(Counter(recipe.strategy for recipe in RECIPES).values()) == {4}
    assert {recipe.ratio for recipe in RECIPES} == set(candidates.RATIOS)
    assert {recipe.focus_layers[0] for recipe in RECIPES} == {3, 5, 7, 9}
    assert candidates.recipes(OWN, 12, [(2, 3)], [0.1], ["topk"]) == [
        Recipe((0, 1), (2, 3), 0.1, "topk")
    ]
