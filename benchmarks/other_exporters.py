"""`focus-export onnx` on real weights from two exporters, against the method in PyTorch.

optimum needs an older transformers, so it is installed in an environment of its own.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.common import parser, row, timed
from focus_runtime import load
from focus_runtime.comparison import agreement, distance
from focus_runtime.images import read_image
from tests.support.foreign import in_pytorch

MODELS = {
    "facebook/dinov2-small": transformers.AutoModel,
    "google/vit-base-patch16-224": transformers.AutoModelForImageClassification,
}
PHOTOS = 16


def by_optimum(name: str, folder: Path, work: Path) -> list[object]:
    tools = work / "optimum/bin"
    if not (tools / "optimum-cli").exists():
        subprocess.run([sys.executable, "-m", "venv", tools.parent], check=True)
        packages = [f"torch=={torch.__version__}", "optimum-onnx[onnxruntime]", "pillow"]
        subprocess.run([tools / "pip", "install", "--quiet", *packages], check=True)
    command = [tools / "optimum-cli", "export", "onnx", "--model", name, folder]
    subprocess.run(command, check=True, stdout=sys.stderr)
    return [folder / "model.onnx"]


def by_torch(name: str, folder: Path, work: Path) -> list[object]:
    folder.mkdir(parents=True, exist_ok=True)
    model, example = MODELS[name].from_pretrained(name), torch.zeros(1, 3, 224, 224)
    torch.onnx.export(model, (example,), folder / "model.onnx", verbose=False)
    return [folder / "model.onnx", "--processor", name]


def main() -> None:
    arguments = parser(__doc__, families=False).parse_args()
    photos = [read_image(path) for path in sorted(arguments.photos.glob("*.jpg"))[:PHOTOS]]
    row("model", "exporter", "export s", "agreement", "one mask", "ratio 0", "masking's effect")
    for name, kind in MODELS.items():
        model = kind.from_pretrained(name)
        processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
        for exporter in (by_optimum, by_torch):
            folder = arguments.work / f"{Path(name).name}-{exporter.__name__}"
            given = exporter(name, folder, arguments.work)
            options = ["--source-layers", "2-5", "--focus-layers", "6-9", "--precision", "fp32"]
            seconds, _ = timed("onnx", *given, *options, "--out", folder / "engine")
            engine = load(folder / "engine", "cpu")
            masked, stock = zip(
                *(in_pytorch(model, processor, x, engine.manifest.recipe) for x in photos),
                strict=True,
            )
            keeps, wanted = (
                [getattr(x, key).numpy() for x in masked] for key in ("keep", "embeddings")
            )
            one_mask, unmasked = (
                np.stack([result.embeddings for result in engine.encode(photos, **call)])
                for call in ({"keep": keeps}, {"ratio": 0})
            )
            selected = np.concatenate([result.keep for result in engine.encode(photos)])
            row(
                name,
                exporter.__name__.removeprefix("by_"),
                f"{seconds:.0f}",
                f"{agreement(selected, np.stack(keeps)):.3%}",
                distance(one_mask, np.stack(wanted)),
                distance(unmasked, np.stack(stock)),
                distance(np.stack(wanted), np.stack(stock)),
            )


if __name__ == "__main__":
    main()
