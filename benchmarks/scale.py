"""Time and memory at the usual size and at ten times it, each in a new process."""

import json
import tempfile
from pathlib import Path

from PIL import Image

from benchmarks.common import apart, export, export_mmada, parser, row, timed
from focus_runtime.images import list_images


def scaled(photo: Path, size: tuple[int, int], out: Path) -> Path:
    Image.open(photo).resize(size).save(out)
    return out


def pope_files(count: int, folder: Path) -> list[str]:
    entries = {
        "questions": lambda n: {"id": n, "image": f"{n // 6}.jpg", "text": "A dog?", "label": "no"},
        "answers": lambda n: {"id": n, "answer": "No, there is no dog in the image."},
    }
    for name, entry in entries.items():
        (folder / f"{name}-{count}").write_text(json.dumps([*map(entry, range(count))]))
    return [f"--{name}={folder / name}-{count}" for name in entries]


def main() -> None:
    arguments = parser(__doc__, families=False).parse_args()
    work, photos = arguments.work, list_images(arguments.photos)
    one, ten = (
        export("smolvlm", work, "--target", "cpu", "--max-tiles", n)[0] for n in ("1", "10")
    )
    decoder = export_mmada(2, work, "--target", "cpu", "--max-pixels", "65536", "--no-verify")[0]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        usual, square, large, phone = (
            apart(scaled, photos[0], size, folder / f"{size[1]}.jpg")
            for size in ((640, 480), (640, 640), (2024, 1518), (16320, 12240))
        )

        def encode(engine: Path, *images: Path) -> list[object]:
            return ["focus-run", "encode", engine, *images, "--out", folder / "out.npz"]

        def generate(tokens: int) -> list[object]:
            prompt = "x" * (tokens - 320)  # a token a letter, beside the image, template and masks
            return ["focus-run", "generate", decoder, usual, "--prompt", prompt, "--length=2"]

        cases = {
            "Pixels: 0.3, 3 and 200 million": [encode(one, x) for x in (usual, large, phone)],
            "Tiles: 1 and 10": [encode(one, square), encode(ten, square)],
            "Images: 10 and 100": [encode(one, *photos[:count]) for count in (10, 100)],
            "A decoder's prompt: about 400 and 4,000 tokens": [generate(400), generate(4000)],
            "Answers to score: 9,000 and 90,000": [
                ["focus-export", "score", "pope", *pope_files(count, folder)]
                for count in (9000, 90000)
            ],
        }
        for warming in (encode(one, usual), encode(ten, usual), generate(400)):  # for the probes
            timed(*warming[1:], program="focus-run")
        for name, commands in cases.items():
            figures = (timed(*rest, program=str(program)) for program, *rest in commands)
            row(name, *(f"{seconds:.1f} s, {memory:.2f} GB" for seconds, memory in figures))


if __name__ == "__main__":
    main()
