"""Each benchmark's scorer, against cases worked by hand."""

import importlib.util
import json
from collections import Counter
from pathlib import Path

import pytest

from focus_calibration.coco import read_annotations
from focus_calibration.scoring import amber, amber_language
from focus_calibration.scoring.pope_questions import SPLITS, make_questions
from focus_calibration.scoring.vocabulary import Vocabulary, read_synonyms
from focus_export.cli import main
from focus_runtime import UnavailableError
from tests.support.benchmarks import SYNONYMS, coco, write_coco, write_lines

MENTIONS = {
    "Two dogs, three puppies and some men": ["dog", "dog", "person"],
    "Knives, mice, buses, cows, children and wine glasses": [
        *("knife", "mouse", "bus", "cow", "person", "wine glass")
    ],
    "A hot dog beside two HOT DOGS": ["hot dog", "hot dog"],
    "It is hot, dog days are here": ["dog"],
    "A baby elephant and two adult elephants": ["elephant", "elephant"],
    "A baby and an elephant": ["person", "elephant"],
    "A baby animal": [],
    "The toilet seat is up": ["toilet"],
    "The seat of the toilet, and a chair": ["toilet", "chair"],
    "A seat": ["chair"],
    "A snowboard under clear skies": ["snowboard"],
    "Her eyes": [],
    "A passenger train, a passenger jet and train tracks": ["train", "airplane"],
    "A teddy bear on the dining table": ["teddy bear", "dining table"],
    "The dog's trunk of junk. **Dog**: dog-like": ["dog", "dog"],
}


@pytest.mark.parametrize("source", ["ours", "published"])
def test_chair_finds_these_objects(request, tmp_path, source):
    (path := tmp_path / "synonyms.txt").write_text(SYNONYMS)
    if source == "published":
        path = request.getfixturevalue("shared") / "benchmarks/chair_synonyms.txt"
    words = Vocabulary(read_synonyms(path), ())
    assert {text: [x.object for x in words.mentions(text)] for text in MENTIONS} == MENTIONS


def test_chair(score):
    files = write_coco([["dog", "person"], ["elephant", "bus"], ["toilet"], [], ["cow"]])
    captions = [
        "A man walks two dogs. The dog eats a hot dog.",  # 4 mentions of 3 objects; 1 is absent
        "A baby elephant.",
        "A toilet seat, a table and more tables.",  # 3 mentions of 2 objects; 2 are absent
        None,
    ]
    write_lines("a.jsonl", [{"image_id": n, "caption": x} for n, x in enumerate(captions)])
    found = score("chair", *files, "--answers=a.jsonl")
    expected = {"chair_s": 2 / 4, "chair_i": 3 / 8, "recall": 4 / 5, "precision": 4 / 6}
    expected |= {"f1": 2 * 4 / (5 + 6), "length": (11 + 3 + 8) / 4, "questions": 4, "missing": 1}
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    assert found["missing_ids"] == ["3"]

    told = [{"image_id": n, "caption": "A table." if n == 2 else "."} for n in range(4)]
    Path("captions.json").write_text(json.dumps({"annotations": told}))
    found = score("chair", *files, "--answers=a.jsonl", "--captions=captions.json")
    assert (found["chair_s"], found["recall"]) == pytest.approx((1 / 4, 5 / 6))


def test_pope(score, command):
    cases = [
        ("yes", "Yes, there is a snowboard."),
        ("yes", "There is a snowboard. It is not red."),  # no negation in the first sentence
        ("yes", "NO!"),
        ("yes", None),
        ("no", "No, her eyes are closed."),
        ("no", "There is not one"),
        ("no", "Yes"),
        ("no", " "),
    ]
    questions = [
        {"question_id": n, "image": "a", "text": f"{n}?", "label": x[0]}
        for n, x in enumerate(cases)
    ]
    answers = [{"question_id": n, "text": x[1]} for n, x in enumerate(cases) if x[1]]
    files = [
        "--questions",
        write_lines("q.json", questions),
        "--answers",
        write_lines("a", answers),
    ]
    found = score("pope", *files)
    expected = {
        "accuracy": 4 / 8,
        "precision": 2 / 4,
        "recall": 2 / 4,
        "f1": 0.5,
        "yes_ratio": 3 / 8,
    }
    assert {name: found[name] for name in expected} == expected
    assert (found["missing_ids"], found["unreadable_ids"]) == (["3", "7"], ["1"])
    assert "2 of 8 answers are missing: 3, 7" in command(main, "score", "pope", *files)[1]


def test_popes_published_questions_with_answers_in_its_own_form(score, shared):
    path = shared / "benchmarks/coco_pope_adversarial.json"
    asked = [json.loads(line) for line in path.read_text().splitlines()]
    answers = [
        {"question": q["text"], "answer": q["label"] if n % 3 else "yes"}
        for n, q in enumerate(asked)
    ]
    found = score("pope", "--questions", path, "--answers", write_lines("a.json", answers))
    assert (found["questions"], found["recall"]) == (3000, 1)
    assert found["accuracy"] == pytest.approx(5 / 6)


def test_popes_questions_from_annotations(tmp_path):
    objects = (
        [["person", "dog"]] * 3 + [["person"]] * 3 + [["bus"]] * 5 + [["skis", "snowboard"]] * 2
    )
    objects += [["skis"], ["elephant", "cow", "dog", "person"], []]
    (tmp_path / "a.json").write_text(json.dumps(coco(objects)))
    listed = read_annotations(tmp_path / "a.json")
    questions = make_questions(listed, listed.images, SPLITS, 0)
    for question in questions:
        name = question.text.split(" ", 3)[3].removesuffix(" in the image?")
        assert (name in objects[int(question.image[:-4])]) == (question.label == "yes")
    assert len({(q.task, q.image, q.text) for q in questions}) == len(questions)
    assert set(Counter((q.task, q.label) for q in questions).values()) == {6 + 3 + 5 + 4 + 1 + 3}
    absent = {q.task: q.text for q in questions if (q.image, q.label) == ("13.png", "no")}
    assert absent["popular"] == "Is there a person in the image?"
    assert absent["adversarial"] == "Is there a snowboard in the image?"
    assert "Is there an elephant in the image?" in {q.text for q in questions}
    assert questions == make_questions(listed, listed.images[::-1], SPLITS, 0)
    assert questions != make_questions(listed, listed.images, SPLITS, 1)


def test_questions_are_written_for_score_and_never_over_a_file(command, score):
    write_coco([["dog"], ["bus"], ["cow"]])
    arguments = "questions", "--annotations=objects.json", "--out=q.jsonl"
    assert "18 questions on 3 images" in command(main, *arguments)[1]
    write_lines("a.jsonl", [{"id": n, "answer": "Yes"} for n in range(1, 7)])
    tasks = score("pope", "--questions=q.jsonl", "--answers=a.jsonl")["tasks"]
    assert {name: x["accuracy"] for name, x in tasks.items()} == {
        "random": 0.5,
        "popular": 0,
        "adversarial": 0,
    }
    assert "exists" in command(main, *arguments)[2]


def test_mme(score):
    Path("results").mkdir()
    Path("results/existence.txt").write_text(
        "1.jpg\tA dog?\tYes\tYes, a dog.\n1.jpg\tA cat?\tNo\tno\n"
        "2.jpg\tEyes?\tYes\tEyes are visible\n2.jpg\tSkis?\tNo\tSnowboard\n"
    )
    Path("results/OCR.txt").write_text("1.jpg\tA?\tYes\t**Yes**\n1.jpg\tB?\tNo\n")
    Path("results/code_reasoning.txt").write_text("not a perception task")
    found = score("mme", "--answers=results")
    assert found["tasks"] == {
        "existence": {"score": 100, "accuracy": 0.5, "accuracy_plus": 0.5},
        "ocr": {"score": 50, "accuracy": 0.5, "accuracy_plus": 0},
    }
    assert (found["score"], found["unreadable"], found["missing_ids"]) == (150, 2, ["ocr/1/2"])
    assert score("mme", "--answers=results", "--tasks", "OCR")["score"] == 50
    assert "task color" in score("mme", "--answers=results", "--tasks", "color")
    Path("results/OCR.txt").write_text("1.jpg\tA?\tYes\tYes,\nit is.\n")
    assert "OCR.txt, line 2" in score("mme", "--answers=results")


@pytest.fixture
def amber_files(command):
    related = {
        "dog": ["puppy"],
        "road": ["street"],
        "sky": [],
        "cloud": [],
        "car": [],
        "truck": [],
        "sign": [],
    }
    Path("relation.json").write_text(json.dumps(related))
    Path("safe_words.txt").write_text("sign\n")
    types = ["hallucination", "attribute-state", "attribute-number", "relation"]
    annotations = [
        {"id": 1, "type": "generative", "truth": ["dog", "road", "car"], "hallu": ["sky", "cloud"]},
        {"id": 2, "type": "generative", "truth": ["sky"], "hallu": ["dog"]},
        *(
            {"id": n, "type": f"discriminative-{kind}", "truth": truth}
            for n, kind, truth in zip((3, 4, 5, 6), types, ("no", "no", "yes", "no"), strict=True)
        ),
    ]
    texts = ["A puppy and two dogs sit by a sign and a truck, under clouds.", "The sky."]
    texts += ["No", "Yes", "no, two", "Eyes"]
    write_lines("a.json", [{"id": n, "response": text} for n, text in enumerate(texts, 1)])
    return [
        "amber",
        "--annotations",
        write_lines("annotations.json", annotations),
        "--answers=a.json",
    ]


def test_amber(score, amber_files):
    found = score(*amber_files, "--lists-only")
    expected = {"chair": 2 / 6, "cover": 2 / 4, "hal": 1 / 2, "cog": 1 / 3}
    expected |= {
        "accuracy": 1 / 4,
        "precision": 1 / 2,
        "recall": 1 / 3,
        "f1": 2 / 5,
        "unreadable": 1,
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    accuracy = {task: figures["accuracy"] for task, figures in found["tasks"].items()}
    assert accuracy == {"existence": 1} | dict.fromkeys(
        ("attribute", "attribute/state", "attribute/number", "relation"), 0
    )


def test_amber_forgives_a_word_that_is_like_a_present_object(score, amber_files, monkeypatch):
    class Alike(amber_language.ListsOnly):
        def alike(self, first, second):
            return first == second or {first, second} == {"car", "truck"}

    monkeypatch.setattr(amber, "ListsOnly", Alike)
    found = score(*amber_files, "--lists-only")
    assert (found["chair"], found["cover"]) == pytest.approx((1 / 6, 3 / 4))


def test_amber_says_what_to_install(score, amber_files, monkeypatch):
    monkeypatch.setattr(amber_language, "VECTORS", "absent_model")
    assert "focus-export[amber]" in score(*amber_files)


def test_ambers_own_language_tools():
    if not importlib.util.find_spec("spacy"):
        pytest.skip("needs the amber extra and its data")
    try:
        language = amber_language.Language()
    except UnavailableError as error:
        pytest.skip(str(error))
    text = 'Two men watch "the dogs", and a watch.'
    found = [(noun, text[slice(*span)]) for noun, span in language.nouns(text)]
    assert found[-2:] == [("dog", "dogs"), ("watch", "watch")] and len(found) == 3
    assert language.alike("dog", "puppy") and not language.alike("dog", "road")
