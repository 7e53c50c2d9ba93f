"""Against what the methods' authors' own code gave, on the tiny checkpoints in ../shared/golden."""

import numpy as np
import onnx_ir as ir
import pytest
from safetensors.numpy import load_file

from focus_export.families.mmada import Magvit
from focus_export.repository import Repository
from focus_export.staging import save_graph
from focus_runtime import load
from focus_runtime.backends.sessions import cpu_session


def test_calibration_finds_the_same_heads_and_shifts(golden):
    _, bundle, expected = golden
    for scale in bundle.uvc.scales:
        assert [[h.layer, h.head] for h in scale.heads] == expected[f"{scale.name}_heads"].tolist()
        assert scale.separates
    assert np.abs(bundle.uvc.shift() - expected["shift"]).max() <= 1e-5


@pytest.mark.parametrize("kind", ["", "shifted_"])
def test_logits_activations_and_tokens(golden, backend, kind):
    folder, bundle, expected = golden
    engine = load(folder, backend, bundle if kind else None)
    ids = expected["input_ids"]
    for given, name in ((ids, "logits"), (expected["partial_ids"], "partial_logits")):
        assert np.abs(engine.logits(given) - expected[kind + name]).max() <= 1e-4
    assert np.abs(engine.activations(ids)[0] - expected["mask_mean_activations"]).max() <= 1e-5
    for steps, block in ((16, 16), (6, 16), (8, 8)):
        tokens = engine.unmask(ids, steps=steps, block=block)
        assert np.array_equal(tokens, expected[f"{kind}tokens_steps{steps}_block{block}"])


def test_magvit_gives_the_same_codes(shared, tmp_path):
    expected = load_file(shared / "golden/magvit/expected.safetensors")
    module = Magvit(Repository(str(shared / "golden/magvit")))
    # The golden pixels are not whole levels, so the graph's first cast is given floats.
    graph = module.trace()
    graph.graph.inputs[0].type = ir.TensorType(ir.DataType.FLOAT)
    save_graph(graph, tmp_path / "magvit.onnx")
    pixels = (expected["pixel_values"][0].transpose(1, 2, 0) + 1) * 127.5
    codes, latents = cpu_session(tmp_path / "magvit.onnx").run(None, {"pixels": pixels})
    assert np.array_equal(codes.ravel(), expected["codes"][0])
    assert np.abs(latents - expected["latents"][0]).max() <= 1e-4
