"""Files as people save them give the same figures, or a message with the file and line."""

import json
from pathlib import Path

import pytest

from tests.support.benchmarks import SYNONYMS, coco, write_coco, write_lines

QUESTIONS = [
    {"question_id": n, "image": f"{n // 2}.png", "text": f"Is {n} there?", "label": label}
    for n, label in enumerate(["yes", "no", "yes", "no", "no"])
]
ANSWERS = [{"question_id": n, "answer": x} for n, x in enumerate(["Yes", "No", "No", "no", "yes"])]
CAPTIONS = [{"image_id": 0, "caption": "A dog and a bus."}, {"image_id": 1, "caption": "A man."}]
OBJECTS = [["dog", "cow"], ["person"]]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def ids_as(form):
    return lambda records: lines(
        {k: form(x) if k.endswith("id") else x for k, x in r.items()} for r in records
    )


FORMS = {
    "array": json.dumps,
    "indented array": lambda records: json.dumps(records, indent=2),
    "indented objects": lambda records: "\n".join(json.dumps(x, indent=2) for x in records),
    "byte-order mark": lambda records: "\ufeff" + lines(records),
    "CRLF": lambda records: lines(records).replace("\n", "\r\n"),
    "blank lines": lambda records: "\n" + lines(records).replace("\n", "\n \n"),
    "another order": lambda records: lines(records[::-1]),
    "upper case": lambda records: lines(records).upper(),
    "ids as strings": ids_as(str),
    "ids with zeros": ids_as("{:012}".format),
    "ids with a point": ids_as(float),
    "a line twice": lambda records: lines([*records, records[0]]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_figures(score, form):
    files = {"q": QUESTIONS, "a": ANSWERS, "c": CAPTIONS}
    commands = [
        ["pope", "--questions=q", "--answers=a"],
        ["chair", *write_coco(OBJECTS), "--answers=c"],
    ]
    for name, records in files.items():
        write_lines(name, records)
    clean = [score(*each) for each in commands]
    assert (clean[0]["accuracy"], clean[1]["chair_s"]) == (0.6, 0.5)
    for name, records in files.items():
        Path(name).write_bytes(FORMS[form](records).encode())
        assert [score(*each) for each in commands] == clean


def test_annotations_and_synonyms_in_other_forms(score):
    arguments = ["chair", *write_coco(OBJECTS), "--answers", write_lines("c", CAPTIONS)]
    clean, content = score(*arguments), coco(OBJECTS)
    for entry in content["annotations"]:
        entry.update(
            image_id=str(entry["image_id"]), category_id=str(entry["category_id"]), iscrowd=1
        )
    for entry in content["categories"]:
        entry["name"] = entry["name"].title()
    text = json.dumps({key: entries[::-1] for key, entries in content.items()}, indent=1)
    for name, saved in (("objects.json", text), ("synonyms.txt", SYNONYMS.upper())):
        Path(name).write_bytes(("\ufeff" + saved.replace("\n", "\r\n\r\n")).encode())
    assert score(*arguments) == clean


@pytest.mark.parametrize(
    ("name", "line", "message"),
    [
        ("a", '{"question_id": 1, "answer": "No"', "a, line 3: this is not JSON"),
        ("a", '{"question_id": 9, "answer": "No"}', "a, line 2: there is no such question"),
        ("a", '{"question_id": 0, "answer": "No"}', "a, line 2: line 1 has another answer"),
        ("a", '{"question_id": 1, "reply": "No"}', "a, line 2: this entry has no 'answer'"),
        ("a", '{"question_id": 1, "answer": 0}', "a, line 2: its 'answer' is of the wrong type"),
        ("a", '{"id": 1, "answer": "no", "output": "Yes"}', "a, line 2: the answer may be"),
        ("a", '{"question": "Is 3 there?", "answer": "No"}', "a, line 2: this answers another"),
        ("a", json.dumps(QUESTIONS[1]), "a, line 2: this entry has no 'answer'"),
        ("a", '"No"', "a, line 2: each entry is a JSON object"),
        ("q", json.dumps(QUESTIONS[1] | {"label": "maybe"}), "q, line 2: the label is yes or no"),
        ("q", json.dumps(QUESTIONS[1] | {"question_id": 0}), "q, line 2: id 0 is on line 1 too"),
        ("q", '{"question_id": 1}', "q, line 2: this entry has no 'image'"),
    ],
)
def test_a_fault_is_named_by_file_and_line(score, name, line, message):
    write_lines("q", QUESTIONS), write_lines("a", ANSWERS)
    first, _, *rest = Path(name).read_text().splitlines()
    Path(name).write_text("\n".join([first, line, *rest]))
    assert message in score("pope", "--questions=q", "--answers=a")


def test_files_that_are_cut_short_empty_or_not_utf8(score):
    arguments = "pope", "--questions", write_lines("q", QUESTIONS), "--answers=a"
    cut = json.dumps(ANSWERS, indent=1)[:-2].encode()
    for data, line in ((cut, 21), (b"", 1), (b"[]", 1), (lines(ANSWERS).encode("utf-16"), 1)):
        Path("a").write_bytes(data)
        assert f"a, line {line}:" in score(*arguments)
    write_lines("a", [{"answer": "Yes"}])
    assert "1 answers cannot be paired in order with 5" in score(*arguments)
    write_lines("a", [x | {"output": "Yes"} for x in ANSWERS])
    assert score(*arguments, "--key=output")["accuracy"] == 0.4


def test_a_fault_in_annotations_is_named_by_line(score):
    arguments = ["chair", *write_coco(OBJECTS), "--answers", write_lines("c", CAPTIONS)]
    text = Path("objects.json").read_text().replace('{"image_id"', '\n{"image_id"')
    for spoiled in (
        text.replace('"image_id": 1', '"image": 1'),
        text.replace('"image_id": 1,', "?"),
        text[:-3],
    ):
        Path("objects.json").write_text(spoiled)
        assert "objects.json, line 4:" in score(*arguments)
    Path("objects.json").write_text(text)
    Path("synonyms.txt").write_text("dog, puppy\n\ncat; kitten\n")
    assert "synonyms.txt, line 3:" in score(*arguments)
