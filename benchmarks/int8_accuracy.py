"""SmolVLM's real weights in int8 and at the default precision, against fp32, on other photos."""

import numpy as np

from benchmarks.common import export, parser, row
from focus_runtime import load
from focus_runtime.comparison import agreement, distance


def main() -> None:
    options = parser(__doc__, families=False)
    options.add_argument("--calibration", default="../shared/coco/train2017")
    arguments = options.parse_args()
    photos, limits = sorted(arguments.photos.glob("*.jpg")), ("--target", "cpu", "--max-tiles", "1")
    usual = export("smolvlm", arguments.work, *limits)[0]
    int8 = export(
        "smolvlm", arguments.work, *limits, "--precision", "int8", "--images", arguments.calibration
    )[0]
    expected = load(usual, "onnxruntime").encode(photos)
    row("engine", "photos", "least cosine", "median", "least share of kept tokens", "median")
    for engine in map(load, (int8, usual)):
        pairs = list(zip(engine.encode(photos), expected, strict=True))
        cosines = [distance(a.embeddings[None], b.embeddings[None]).cosine for a, b in pairs]
        shares = [agreement(a.keep, b.keep) for a, b in pairs]
        figures = (f"{f(values):.4f}" for values in (cosines, shares) for f in (min, np.median))
        row(engine.backend.description, len(photos), *figures)


if __name__ == "__main__":
    main()
