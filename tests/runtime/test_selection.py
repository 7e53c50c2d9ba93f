"""Both forms of DPP selection against the fp64 reference, and that against determinants."""

import re
import shutil
import subprocess

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
import torch

from focus_export import reference
from focus_passes import dpp_graph
from focus_runtime import FocusError
from focus_runtime.cuda import dpp
from focus_runtime.cuda.device import Device
from focus_runtime.selection import kept_count


def problem(tiles, tokens, width, seed=0):
    random = np.random.default_rng(seed)
    importance = random.lognormal(0, 0.7, (tiles, tokens))
    features = random.normal(0.5, 1, (tiles, tokens, width)) * random.uniform(1, 9, (tokens, 1))
    return importance.astype(np.float32), features.astype(np.float32)


def expected_slots(importance, features, count, has_cls):
    rows = []
    for q, f in zip(importance, features, strict=True):
        picks = reference.select(torch.tensor(q).double(), torch.tensor(f).double(), count).tolist()
        rows.append(picks + [-1 if 0 in picks else 0] * has_cls)
    return rows


def select_on_cpu(importance, features, count, has_cls):
    session = onnxruntime.InferenceSession(
        ir.to_proto(dpp_graph(has_cls=has_cls)).SerializeToString()
    )
    return [
        session.run(None, {"importance": q, "features": f, "count": np.array([count])})[0].tolist()
        for q, f in zip(importance, features, strict=True)
    ]


def select_with_kernel(importance, features, count, has_cls):
    tiles, tokens, width = features.shape
    slots = np.empty((tiles, count + has_cls), np.int32)
    device = Device()
    with device.current():
        kernel = dpp.DppKernel(device, tiles, tokens, width)
        buffers = [device.allocate(array.nbytes) for array in (importance, features, slots)]
        device.upload(buffers[0], importance)
        device.upload(buffers[1], features)
        kernel.enqueue(*buffers, shape=features.shape, count=count, has_cls=has_cls)
        device.download(slots, buffers[2])
        device.synchronize()
    return slots.tolist()


@pytest.fixture(params=["cpu", "shim-sm75", "shim-sm86", "gpu"])
def select(request):
    if request.param == "cpu":
        return select_on_cpu
    if request.param == "gpu":
        request.getfixturevalue("real_gpu")
    else:
        request.getfixturevalue("driver").capability = int(request.param[-2:])
    return select_with_kernel


def test_reference_maximises_the_determinant_at_each_step():
    (q,), (f,) = (array.astype(np.float64) for array in problem(1, 20, 16))
    unit = f / np.linalg.norm(f, axis=1, keepdims=True)
    kernel = np.diag(q) @ unit @ unit.T @ np.diag(q)
    picks = []
    for _ in range(12):
        others = [token for token in range(20) if token not in picks]
        picks.append(max(others, key=lambda t: np.linalg.det(kernel[np.ix_(*[[*picks, t]] * 2)])))
    assert reference.select(torch.tensor(q), torch.tensor(f), 12).tolist() == picks


@pytest.mark.parametrize(
    ("tiles", "tokens", "width", "count"),
    [
        (1, 1, 1, 1),
        (3, 2, 3, 1),
        (2, 33, 40, 33),
        (3, 65, 67, 32),  # exactly one panel
        (2, 130, 100, 65),  # one pick into a third panel
        (1, 577, 1024, 230),  # LLaVA
        (1, 1024, 96, 70),  # the most threads in a block
        (2, 1025, 48, 35),  # two tokens a thread
        (1, 2048, 24, 18),
        (2, 2049, 150, 14),  # no matrix
        (1, 9000, 12, 6),  # several tokens a warp
    ],
)
def test_picks_as_fp64_does(select, tiles, tokens, width, count):
    arguments = (*problem(tiles, tokens, width), count, tokens % 2 == 1)
    assert select(*arguments) == expected_slots(*arguments)


@pytest.mark.parametrize("tokens", [100, 1100, 2100])
class TestEachPath:
    def test_fills_by_importance_past_the_rank(self, select, tokens):
        importance, features = problem(2, tokens, 40)
        features[0] = (
            features[0, :, :3] @ features[0, :3]
        )  # one tile is spent long before the other
        slots = select(importance, features, 70, True)
        assert slots == expected_slots(importance, features, 70, True)
        assert (np.diff(importance[0, slots[0][3:70]]) < 0).all()

    def test_ties_go_to_the_lower_index(self, select, tokens):
        importance = np.ones((1, tokens), np.float32)
        features = np.eye(4, dtype=np.float32)[None, np.arange(tokens) * 4 // tokens]
        firsts = [n * tokens // 4 for n in range(4)]
        assert select(importance, features, 7, False) == [[*firsts, 1, 2, 3]]

    def test_zero_features_and_zero_importance_are_spent(self, select, tokens):
        importance, features = problem(2, tokens, 8)
        importance[0, 5], features[0, 5], importance[0, :3], features[1] = 99, 0, 0, 0
        slots = select(importance, features, 10, False)
        assert slots == expected_slots(importance, features, 10, False)
        assert slots[0][8] == 5

    def test_cls_takes_the_spare_slot_only_if_it_lost(self, select, tokens):
        importance, features = problem(2, tokens, 8)
        importance[:, 0] = [1e-3, 1e3]
        lost, won = select(importance, features, 4, True)
        assert (lost[-1], won[0], won[-1]) == (0, 0, -1)

    def test_slots_stay_in_range_when_inputs_are_not_finite(self, select, tokens):
        importance, features = problem(2, tokens, 8)
        importance[0, ::7], features[1, ::3], features[1, 1] = np.nan, np.nan, np.inf
        for slots in select(importance, features, 20, False):
            assert len(slots) == 20 and min(slots) >= 0 and max(slots) < tokens


def test_a_large_image_on_the_cpu_past_the_rank():
    importance, features = problem(1, 6000, 160)
    arguments = (importance**0.2, features, 2100, False)  # so flat that rounds end early
    slots, expected = select_on_cpu(*arguments)[0], expected_slots(*arguments)[0]
    assert slots[:150] == expected[:150] and set(slots) == set(expected)


def test_the_largest_images_on_a_gpu(real_gpu):
    arguments = (*problem(1, 16384, 256), 5734, False)
    slots, expected = select_with_kernel(*arguments)[0], expected_slots(*arguments)[0]
    assert len(set(slots) & set(expected)) >= 0.995 * len(expected)


@pytest.mark.parametrize(
    ("tiles", "tokens", "width", "count"),
    [(32, 577, 1024, 230), (7, 1025, 1024, 615), (1, 1564, 1280, 547), (3, 4100, 1280, 1435)],
)
def test_full_size_batches_on_a_gpu(real_gpu, tiles, tokens, width, count):
    arguments = (*problem(tiles, tokens, width), count, False)
    for pair in zip(select_with_kernel(*arguments), expected_slots(*arguments), strict=True):
        assert len(np.intersect1d(*pair)) >= 0.995 * count


@pytest.mark.parametrize("case", [name for name in vars(TestEachPath) if name.startswith("test")])
def test_ties_and_spent_kernels_at_the_most_tokens_on_a_gpu(real_gpu, case):
    getattr(TestEachPath(), case)(select_with_kernel, 16384)


@pytest.mark.parametrize("capability", [75, 80, 87, 90, 120])
def test_nvrtc_compiles_every_kernel(capability):
    pytest.importorskip("cuda.bindings")
    cubin = dpp.compile_kernels(capability)
    assert all(f".text.{name}\0".encode() in cubin for name in dpp.KERNELS)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("capability", [75, 90])
def test_nvcc_keeps_the_panel_in_registers(capability, tmp_path):
    options = f"-arch=sm_{capability} -cubin -Werror all-warnings -Xptxas -v".split()
    command = ["nvcc", *options, dpp.SOURCE, "-o", tmp_path / "dpp.cubin"]
    log = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    frames = [int(size) for size in re.findall(r"(\d+) bytes stack frame", log)]
    assert len(frames) == len(dpp.KERNELS)
    assert max(frames) <= 32  # the panel is 128 bytes


@pytest.mark.parametrize(
    ("ratio", "tokens", "count"),
    [(0.9, 1000, 100), (0.6, 577, 230), (0.35, 1024, 665), (np.float32(0.1), 10, 9), (1, 9, 1)],
)
def test_count_is_the_floor_of_the_exact_product(ratio, tokens, count):
    assert kept_count(ratio, tokens) == count


@pytest.mark.parametrize("ratio", [-0.1, 60, float("nan"), "0.5", True])
def test_refuses_other_ratios(ratio):
    with pytest.raises(FocusError, match="from 0 to 1"):
        kept_count(ratio, 10)
