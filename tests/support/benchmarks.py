"""Small benchmarks in their own formats, and a model whose answers are scripted."""

import json
from pathlib import Path

from focus_calibration.evaluation.answerer import Answerer, Reply
from tests.support.pictures import picture

SYNONYMS = """person, man, woman, child, baby, adult, passenger
dog, puppy
hot dog
elephant
toilet, urinal
chair, seat
snowboard
skis, ski
train
airplane, jet
knife
mouse
bus
cow
wine glass
dining table, table
teddy bear
bear
"""
CATEGORIES = [line.split(",")[0] for line in SYNONYMS.splitlines()]


def coco(objects, categories=CATEGORIES):
    """`objects` has a list of names for each image. Image n is n.png."""
    return {
        "images": [{"id": n, "file_name": f"{n}.png"} for n in range(len(objects))],
        "categories": [{"id": n, "name": name} for n, name in enumerate(categories)],
        "annotations": [
            {"image_id": n, "category_id": categories.index(name), "bbox": [20, 10, 30, 30]}
            for n, names in enumerate(objects)
            for name in names
        ],
    }


def write_coco(objects, photos=False):
    """In the current folder. Returns the options that name the files."""
    Path("objects.json").write_text(json.dumps(coco(objects)))
    Path("synonyms.txt").write_text(SYNONYMS)
    if photos:
        Path("photos").mkdir()
        for n in range(len(objects)):
            picture(80 + n, 60, n).save(f"photos/{n}.png")  # its width tells which it is
    return ["--annotations=objects.json", "--synonyms=synonyms.txt", *["--images=photos"] * photos]


def write_lines(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


class Scripted(Answerer):
    """`script(image number, method, question)` is the answer."""

    description, description_tokens, identity = "a script", 9, "scripted"

    def __init__(self, script, batch=4):
        self.script, self.batch, self.asked = script, batch, []

    def name(self, method):
        return str(method)

    def answer(self, jobs):
        return [
            Reply(
                {m: [self._one(job, m, x) for x in prompts] for m, prompts in job.prompts.items()},
                {method: job.image.rotate(180) for method in job.prompts if method},
            )
            for job in jobs
        ]

    def _one(self, job, method, prompt):
        asked = job.image.width - 80, method, prompt.text
        answer = self.script(*asked)
        self.asked.append(asked)
        return answer
