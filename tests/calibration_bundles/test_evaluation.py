"""Saving and resuming answers, and the report, with a scripted model."""

import json
import shutil
from pathlib import Path

import pytest

from focus_calibration.coco import read_annotations
from focus_calibration.evaluation.evaluate import evaluate
from focus_calibration.evaluation.journal import open_journal
from focus_calibration.scoring.benchmark import Question
from focus_calibration.scoring.chair import Chair
from focus_calibration.scoring.pope import Pope
from focus_runtime import FocusError
from tests.support.benchmarks import Scripted, write_coco
from tests.support.pictures import picture

OUT = Path("out")
HOSTILE = "<img src=x onerror=\"document.title='run'\"></span><script> {{ 7 * 7 }} &amp;"


def caption(number, method, question):
    return "A dog." if method or number % 2 else "A dog eats two hot dogs."


@pytest.fixture
def run(command):
    write_coco([["dog"]] * 8, photos=True)

    def call(model, method="on", **options):
        listed = read_annotations(Path("objects.json"))
        chair = Chair(listed, listed.images, Path("synonyms.txt"))
        return evaluate(chair, Path("photos"), lambda: (model, method), OUT, **options)

    return call


def test_it_resumes_after_an_interruption_and_asks_nothing_twice(run):
    def interrupted(number, *rest):
        if number == 5:
            raise KeyboardInterrupt
        return caption(number, *rest)

    with pytest.raises(KeyboardInterrupt):
        run(Scripted(interrupted))
    assert not (OUT / "result.json").exists()
    with (OUT / "journal.jsonl").open("ab") as journal:
        journal.write(b'{"key":"cut sh\xc3')
    resumed = run(model := Scripted(caption))
    assert {number for number, *_ in model.asked} == {4, 5, 6, 7}
    run(model := Scripted(caption))
    assert not model.asked
    shutil.rmtree(OUT)
    assert run(Scripted(caption)).data() == resumed.data()
    assert json.loads((OUT / "result.json").read_text())["off"]["chair_s"] == 0.5


def test_an_answer_is_reused_only_if_nothing_behind_it_has_changed(run):
    run(Scripted(caption))
    run(model := Scripted(caption), "another method")
    assert [method for _, method, _ in model.asked] == ["another method"] * 8
    picture(83, 60, seed=99).save("photos/3.png")
    run(model := Scripted(caption))
    assert [number for number, *_ in model.asked] == [3, 3]
    run(model := Scripted(caption), max_tokens=5)
    assert len(model.asked) == 16
    (model := Scripted(caption)).identity = "other weights"
    run(model)
    assert len(model.asked) == 16


def test_images_that_cannot_be_read_are_counted_and_tried_again(run):
    Path("photos/1.png").rename("kept.png")
    Path("photos/2.png").write_text("text")
    data = run(Scripted(caption)).data()
    assert data["on"]["missing_ids"] == ["1", "2"] and data["on"]["recall"] == 6 / 8
    assert len(data["failures"]) == 2 and "2.png" in (OUT / "report.html").read_text()
    Path("kept.png").rename("photos/1.png")
    assert run(Scripted(caption)).data()["on"]["missing_ids"] == ["2"]


def test_a_folder_of_other_files_or_in_use_is_refused(run):
    OUT.mkdir()
    (OUT / "report.html").write_text("mine")
    with pytest.raises(FocusError, match="other files"):
        run(Scripted(caption))
    (OUT / "report.html").rename(OUT / "journal.jsonl")
    with pytest.raises(FocusError, match="not a file of saved answers"):
        run(Scripted(caption))
    assert (OUT / "journal.jsonl").read_text() == "mine"
    (OUT / "journal.jsonl").unlink()
    with open_journal(OUT / "journal.jsonl"), pytest.raises(FocusError, match="Another command"):
        run(Scripted(caption))


def test_a_question_that_splits_share_is_asked_once(run):
    questions = [Question(split, "0.png", "A dog?", "yes", split) for split in ("one", "two")]
    model = Scripted(lambda *_: "Yes")
    result = evaluate(
        Pope(questions), Path("photos"), lambda: (model, "on"), OUT, suffix="Be brief."
    )
    assert model.asked == [(0, None, "A dog? Be brief."), (0, "on", "A dog? Be brief.")]
    assert result.data()["on"]["accuracy"] == 1


def test_the_report_in_a_browser(run):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    from playwright.sync_api import sync_playwright

    name = "<b onmouseover=x>&'\".png"
    Path("photos/0.png").rename(f"photos/{name}")
    Path("objects.json").write_text(
        Path("objects.json").read_text().replace('"0.png"', json.dumps(name))
    )
    result = run(Scripted(lambda *asked: f"{caption(*asked)} {HOSTILE}"), HOSTILE)
    alone = Path(shutil.copy(result.report, "alone.html")).absolute()
    shutil.rmtree(OUT), shutil.rmtree("photos")
    with sync_playwright() as playwright:
        # Without its own policy, so that escaping is what is tested.
        page = playwright.chromium.launch(executable_path=chromium).new_page(bypass_csp=True)
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(alone.as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [alone.as_uri()]
        assert page.title() != "run" and page.locator("script, b").count() == 0
        assert page.locator(".verdict").text_content() == result.comparison.verdict
        assert name in page.locator("h3").all_text_contents()
        assert all(text.endswith(HOSTILE) for text in page.locator(".answer").all_text_contents())
        assert page.locator("mark").all_text_contents() == ["hot dogs"] * 4
        assert page.evaluate("[...document.images].map(image => image.naturalHeight)") == [60] * 16
        page.check("#differing")
        assert page.locator("article:visible").count() == 4
