"""From a JPEG file to tiles: ours against transformers' Pillow processor, on three sizes."""

import statistics
import tempfile
from pathlib import Path

from PIL import Image

from benchmarks.common import ENCODERS, model, parser, race, row
from focus_export.checkpoint import Checkpoint
from focus_export.families import get_family
from focus_runtime.images import read_image
from focus_runtime.preprocessing import prepare

SIZES = [(160, 120), (640, 480), (6000, 4000)]


def time_both(checkpoint: Checkpoint, photo: Path) -> list[float]:
    processor, geometry = checkpoint.image_processor(), checkpoint.geometry
    steps = checkpoint.preprocessing(processor)
    side = geometry.patch_size if geometry.window else geometry.tile_size
    contenders = {
        "ours": lambda path: prepare(read_image(path), steps, side),
        "transformers": lambda path: processor(images=[Image.open(path)]),
    }
    return [1000 * statistics.median(times) for times in race(contenders, [photo] * 7).values()]


def main() -> None:
    arguments = parser(__doc__).parse_args()
    source = Image.open(max(arguments.photos.glob("*.jpg")))
    row("family", "photo", "ours, ms", "transformers, ms")
    with tempfile.TemporaryDirectory() as scratch:
        for family in arguments.family or ENCODERS:
            checkpoint = Checkpoint(get_family(family), model(family, arguments.work))
            for size in SIZES:
                source.resize(size).save(photo := Path(scratch, "photo.jpg"), quality=90)
                times = (f"{time:.1f}" for time in time_both(checkpoint, photo))
                row(family, "{} x {}".format(*size), *times)


if __name__ == "__main__":
    main()
