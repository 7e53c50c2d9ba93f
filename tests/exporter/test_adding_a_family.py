"""docs/adding-a-family.md, followed as it is written."""

import re
import shlex
import sys
import textwrap
from pathlib import Path

import transformers

from focus_export import families
from focus_export.cli import main
from focus_runtime import load
from tests.support import checkpoints, layouts
from tests.support.pictures import picture
from tests.support.source_model import assert_equals_the_source

PAGE = (Path(__file__).parents[2] / "docs/adding-a-family.md").read_text()


def block(language):
    return textwrap.dedent(re.search(f"```{language}\n(.*?) *```", PAGE, re.DOTALL)[1])


def write_paligemma(folder):
    """Eight layers, of which 4 and 5 attend sharply."""
    vision = {"num_hidden_layers": 8, "image_size": 56, "patch_size": 7, "projection_dim": 48}
    transformers.PaliGemmaConfig(
        vision_config=checkpoints.TINY_VISION | vision | {"vision_use_head": False},
        text_config=checkpoints.TINY_TEXT | {"model_type": "gemma", "head_dim": 12},
        projection_dim=48,
    ).save_pretrained(folder)
    transformers.SiglipImageProcessorPil(size={"height": 56, "width": 56}).save_pretrained(folder)
    scales = {f"layers.{n}.self_attn.q_proj.weight": 3 if n in (4, 5) else 0.1 for n in range(8)}
    layouts.write_shards(folder, [layouts.random_tensors(checkpoints.shapes_of(folder), scales)])
    return str(folder)


def test_the_example(command, tmp_path, monkeypatch):
    name = re.search(r"Write `exporter/focus_export/families/(\w+)\.py`", PAGE)[1]
    Path(f"{name}.py").write_text(block("python"))
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(tmp_path)])
    model = write_paligemma(tmp_path / "model")
    for table in (families.ENCODERS, families.DEFAULT_MODELS):
        monkeypatch.setitem(table, name, model)
    Path("photos").mkdir()
    Path("a.png").rename("photos/a.png")
    try:
        for line in block("sh").splitlines():
            status, _, err = command(main, *shlex.split(line)[1:])
            assert status == 0, err
        assert_equals_the_source(load("engine", "onnxruntime"), tmp_path / "engine", picture())
    finally:
        sys.modules.pop(f"{families.__name__}.{name}", None)
