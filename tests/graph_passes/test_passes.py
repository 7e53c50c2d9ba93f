"""Each pass on a small transformer written as ONNX text, against the same model in NumPy."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

import focus_passes as passes
from focus_passes import taps
from focus_passes.editing import HIDDEN, finish
from tests.support.half import rounding_session

TOKENS, WIDTH, HEADS, DEPTH = 10, 8, 2, 4

LAYER = """
    n{i} = LayerNormalization(h{i}, ones)
    q{i}a = MatMul(n{i}, wq{i})  q{i}b = Reshape(q{i}a, split)
    k{i}a = MatMul(n{i}, wk{i})  k{i}b = Reshape(k{i}a, split)
    v{i}a = MatMul(n{i}, wv{i})  v{i}c = Add(v{i}a, ones)  v{i}b = Reshape(v{i}c, split)
    q{i} = Transpose<perm=[0,2,1,3]>(q{i}b)
    k{i} = Transpose<perm=[0,2,1,3]>(k{i}b)
    v{i} = Transpose<perm=[0,2,1,3]>(v{i}b)
    a{i} = Attention(q{i}, k{i}, v{i})
    t{i} = Transpose<perm=[0,2,1,3]>(a{i})  o{i} = Reshape(t{i}, join)  r{i} = Add(h{i}, o{i})
    m{i} = LayerNormalization(r{i}, ones)  u{i} = MatMul(m{i}, wu{i})
    g{i} = Gelu<approximate="tanh">(u{i})  h{next} = Add(r{i}, g{i})
"""

random = np.random.default_rng(0)
WEIGHTS = {
    f"w{kind}{i}": random.normal(0, 0.5, (WIDTH, WIDTH)).astype(np.float32)
    for kind in "qkvu"
    for i in range(DEPTH)
} | {
    "ones": np.ones(WIDTH, np.float32),
    "split": np.array([-1, TOKENS, HEADS, WIDTH // HEADS]),
    "join": np.array([-1, TOKENS, WIDTH]),
}
PIXELS = random.normal(size=(3, TOKENS, WIDTH)).astype(np.float32)


def parse(signature, body, weights):
    header = '<ir_version: 10, opset_import: ["": 23]>'
    tensors = [ir.tensor(array, name=name) for name, array in weights.items()]
    return ir.from_onnx_text(f"{header} g {signature} {{ {body} }}", initializers=tensors)


def transformer(depth=DEPTH, edit=lambda text: text):
    shape = f"float[tiles, {TOKENS}, {WIDTH}]"
    layers = "".join(LAYER.format(i=i, next=i + 1) for i in range(DEPTH))
    body = f"h0 = Neg(pixels) {layers} embeddings = Neg(h{depth})"
    model = parse(f"({shape} pixels) => ({shape} embeddings)", edit(body), WEIGHTS)
    ir.passes.common.ShapeInferencePass()(model)
    return model


def in_numpy(keep=None, focus=()):
    """Each layer's attention probabilities and output."""

    def norm(x):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)

    def heads(x):
        return x.reshape(-1, TOKENS, HEADS, WIDTH // HEADS).swapaxes(1, 2)

    hidden, attentions, outputs = -PIXELS.astype(np.float64), [], []
    for i in range(DEPTH):
        q, k, v = (heads(norm(hidden) @ WEIGHTS[f"w{kind}{i}"]) for kind in "qkv")
        weights = np.exp(q @ k.swapaxes(2, 3) / 2) * (keep[:, None, None] if i in focus else 1)
        attentions.append(weights / weights.sum(-1, keepdims=True))
        hidden = hidden + (attentions[-1] @ (v + 1)).swapaxes(1, 2).reshape(hidden.shape)
        u = norm(hidden) @ WEIGHTS[f"wu{i}"]
        hidden = hidden + u / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (u + 0.044715 * u**3)))
        outputs.append(hidden)
    return attentions, outputs


def run(model, **feeds):
    proto = ir.to_proto(model)
    onnx.checker.check_model(proto, full_check=True)
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    return {v.name: x for v, x in zip(model.graph.outputs, session.run(None, feeds), strict=True)}


def count(model, op_type):
    return sum(node.op_type == op_type for node in model.graph)


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def test_lowering_keeps_the_numbers():
    passes.lower_opset(model := transformer())
    assert (model.opset_imports[""], count(model, "Attention")) == (20, 0)
    close(run(model, pixels=PIXELS)["embeddings"], -in_numpy()[1][-1])


def test_gelu_as_sigmoid_keeps_the_numbers():
    passes.gelu_as_sigmoid(model := transformer())
    assert count(model, "Gelu") == 0
    close(run(model, pixels=PIXELS)["embeddings"], -in_numpy()[1][-1])


def test_dead_layers_go_with_their_weights():
    passes.drop_dead_layers(model := transformer(depth=3))
    assert count(model, "Attention") == 3 and "wq3" not in model.graph.initializers
    close(run(model, pixels=PIXELS)["embeddings"], -in_numpy()[1][2])


@pytest.mark.parametrize(("keep_fused", "fused", "softmaxes"), [(True, 4, 6), (False, 2, 2)])
def test_taps(monkeypatch, keep_fused, fused, softmaxes):
    monkeypatch.setattr(taps, "QUERY_CHUNK", 4)  # chunks of 4, 4 and 2
    source = passes.find_layers(model := transformer(), [1, 2])
    passes.tap_features(model, source[-1])
    passes.tap_importance(model, source, keep_fused=keep_fused)
    passes.tap_total(model)
    assert (count(model, "Attention"), count(model, "Softmax")) == (fused, softmaxes)
    results, (attentions, outputs) = run(model, pixels=PIXELS), in_numpy()
    close(results["importance"], np.mean(attentions[1:3], axis=(0, 2)).sum(axis=1))
    close(results["features"], outputs[2])
    close(results["embeddings"], -outputs[-1])
    close(results["total"], -outputs[-1].sum(axis=(1, 2)))


SLOTS = np.array([[7, 2, 5, 0], [1, 9, 0, -1], [4, 8, 6, -1]], np.int32)
KEEP = np.array([np.isin(range(TOKENS), row) for row in SLOTS])
HIDING = {"slots": SLOTS, "invert": np.array([False]), "offset": np.float32([HIDDEN])}


def masked(source, focus, model=None):
    model = model or transformer()
    source, focus = passes.find_layers(model, source), passes.find_layers(model, focus)
    passes.tap_features(model, source[-1])
    passes.tap_importance(model, source, keep_fused=True)
    passes.add_selection_input(model, has_cls=False)
    passes.add_mask_input(model, focus)
    return model, focus


@pytest.mark.parametrize("form", ["mask", "gather", "gather after the projection"])
def test_masking(form):
    hidden_projection = "k1c = Identity(k1a)  k1b = Reshape(k1c" if "after" in form else None
    old = "k1b = Reshape(k1a"
    model, focus = masked(
        [0], [1, 2], transformer(edit=lambda t: t.replace(old, hidden_projection or old))
    )
    keys = {} if form == "mask" else {"keys": SLOTS}
    if keys:
        passes.gather_keys(model, focus)
        (projection,) = model.graph.initializers["wk1"].consumers()
        assert (projection.inputs[0].producer().op_type == "Gather") == (form == "gather")
    passes.lower_opset(model)
    results = run(model, pixels=PIXELS, **HIDING, **keys)
    assert np.array_equal(results["keep"], KEEP)
    close(results["embeddings"], -in_numpy(KEEP, [1, 2])[1][-1])


def test_the_inverse_and_a_finite_offset():
    passes.lower_opset(model := masked([0], [1, 2])[0])
    results = run(
        model, pixels=PIXELS, slots=SLOTS, invert=np.array([True]), offset=np.float32([2])
    )
    close(results["embeddings"], -in_numpy(np.where(KEEP, np.exp(2), 1), [1, 2])[1][-1])


@pytest.mark.parametrize("has_cls", [True, False])
def test_the_tap_for_analysis(has_cls):
    passes.tap_attention(model := transformer(), passes.find_layers(model), has_cls=has_cls)
    attentions = np.stack(in_numpy()[0], axis=1)
    expected = attentions[:, :, :, 0] if has_cls else attentions.mean(axis=3)
    close(run(model, pixels=PIXELS)["attention"], expected)


def staged(source, focus):
    passes.lower_opset(model := masked(source, focus)[0])
    first = (["pixels"], ["features", "importance"])
    return passes.split_stages(model, [first, (["features", *HIDING], ["embeddings"])])


def test_stages_compose_and_hold_only_their_own_weights():
    first, second = staged([0, 1], [3])
    assert "wq1" in first.graph.initializers.keys() - second.graph.initializers.keys()
    assert "wq2" in second.graph.initializers.keys() - first.graph.initializers.keys()
    features = run(first, pixels=PIXELS)["features"]
    close(run(second, features=features, **HIDING)["embeddings"], -in_numpy(KEEP, [3])[1][-1])


def test_a_mask_before_the_cut_is_refused():
    with pytest.raises(passes.PassError, match="add_mask_input: the focus layers must come after"):
        staged([2], [1])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Attention(", "Attention<is_causal=1>(", "lower_opset: .* not plain bidirectional"),
        ("m0 = LayerNormalization", "m0 = RMSNormalization", "RMSNormalization has no form"),
        (
            "h2 = Add(r1, g1)",
            "h2 = Neg(g1)",
            "find_layers: layer 1 has no residual Add around its MLP",
        ),
        ("Attention(q3, k3, v3)", "Relu(v3)", "no layer 3: the graph has 3"),
    ],
)
def test_refusals_give_the_reason(old, new, message):
    model = transformer(edit=lambda text: text.replace(old, new))
    with pytest.raises(passes.PassError, match=message):
        passes.find_layers(model, range(DEPTH))
        passes.lower_opset(model)


@pytest.mark.parametrize(
    ("half", "tolerance"), [(ir.DataType.FLOAT16, 0.005), (ir.DataType.BFLOAT16, 0.04)]
)
def test_products_go_to_half_and_norms_stay(half, tolerance):
    passes.lower_opset(model := transformer())
    passes.set_precision(model, half)
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    types = {(node.op_type, node.inputs[0].dtype) for node in model.graph if node.inputs}
    assert {dtype for op, dtype in types if op in ("MatMul", "Softmax")} == {half}
    assert {dtype for op, dtype in types if op == "LayerNormalization"} == {ir.DataType.FLOAT}
    (result,), expected = rounding_session(model).run(None, {"pixels": PIXELS}), -in_numpy()[1][-1]
    assert result.dtype == np.float32
    assert 1e-5 < np.linalg.norm(result - expected) / np.linalg.norm(expected) < tolerance


def test_what_overflows_is_found_and_stays_in_fp32():
    def scaled():
        weights = {"up": np.float32([[1000]]), "down": np.float32([[1e-3]])}
        body = "big = MatMul(x, up)  small = MatMul(big, down)  y = MatMul(small, down)"
        finish(model := parse("(float[1,1] x) => (float[1,1] y)", body, weights))
        return model

    x = np.float32([[-100]])
    names = passes.tap_ranges(model := scaled())
    ranges = dict(zip(names, run(model, x=x)["ranges"], strict=True))
    assert ranges == pytest.approx({"big": 1e5, "small": 100, "y": 0.1})
    for overflowing, expected in [((), -np.inf), ({"big"}, -0.1)]:
        passes.set_precision(model := scaled(), ir.DataType.FLOAT16, overflowing)
        assert rounding_session(model).run(None, {"x": x})[0] == pytest.approx(expected, rel=1e-3)
    last = [node for node in model.graph if node.op_type == "MatMul"][-1]
    assert last.inputs[0].dtype == ir.DataType.FLOAT16


def test_a_weight_beyond_fp16_stays_in_fp32():
    model = parse(
        "(float[1,1] x) => (float[1,1] y)", "y = MatMul(x, w)", {"w": np.float32([[1e6]])}
    )
    finish(model)
    passes.set_precision(model, ir.DataType.FLOAT16)
    assert rounding_session(model).run(None, {"x": np.float32([[1e-3]])})[0] == pytest.approx(1e3)
