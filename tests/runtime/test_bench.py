"""`focus-run bench` and its fixture. A clock that the tests own stands in for the machine's."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from focus_runtime.backends.base import Backend
from focus_runtime.bench import measuring
from focus_runtime.bench.running import run_bench
from focus_runtime.cli import main
from tests.support.fake_stage import DOUBLES

COSTS = {"preprocessing": 0.01, "stage 1": 0.06, "selection": 0.005, "stage 2": 0.025}


class Clock:
    """Each part takes its cost, with 3% of noise, and now and then much longer."""

    def __init__(self):
        self.now, self.slowdown, self.random = 0.0, 1.0, np.random.default_rng(0)

    def spend(self, part):
        noise = self.random.lognormal(0, 0.03) * (1 + (self.random.random() < 0.05))
        self.now += COSTS.get(part, 0.1) * self.slowdown * noise


@pytest.fixture
def clock(monkeypatch):
    clock, ended = Clock(), Backend._ended
    monkeypatch.setattr(measuring, "perf_counter", lambda: clock.now)
    monkeypatch.setattr(
        Backend, "_ended", lambda self, part: (clock.spend(part), ended(self, part))
    )
    return clock


@pytest.fixture
def bench(command, exported, clock):
    return lambda *given: command(main, "bench", exported("llava"), "--backend=onnxruntime", *given)


def test_the_report_splits_a_call_into_its_parts(bench):
    status, out, _ = bench("--json", "a.png", "b.png")
    report = json.loads(out)
    medians = {name: part["median_ms"] / 1000 for name, part in report["parts"].items()}
    assert status == 0 and medians == pytest.approx(COSTS, rel=0.05)
    total = report["total"]
    assert 95 < total["median_ms"] < 105 < total["p95_ms"] <= total["max_ms"]
    assert 8 < report["per_second"] < 10.5 and len(report["samples_ms"]) >= 30
    assert total["peak_bytes"] >= report["parts"]["selection"]["peak_bytes"] > 1e7
    assert "ONNX Runtime" in report["backend"] and report["versions"]["numpy"] == np.__version__
    assert "selection" in bench()[1] and "selection" not in bench("--ratio=0")[1]


def test_15_percent_is_caught_and_an_unchanged_engine_passes(bench, clock):
    assert bench("--save", "new/base.json")[0] == 0
    for slowdown, status in [(1, 0), (1.15, 1), (0.7, 0)] * 2:
        clock.slowdown = slowdown
        found, out, _ = bench("--baseline", "new/base.json")
        assert (found, "REGRESSION" in out) == (status, bool(status))
    clock.slowdown = 1.15
    assert bench("--baseline", "new/base.json", "--tolerance=0.2")[0] == 0


def test_a_burst_of_load_is_not_a_regression(bench, clock, monkeypatch):
    bench("--save", "base.json")
    spend, until = clock.spend, clock.now + 7

    def loaded(part):
        clock.slowdown = 1.5 if clock.now < until else 1
        spend(part)

    monkeypatch.setattr(clock, "spend", loaded)
    status, _, err = bench("--baseline", "base.json")
    assert status == 0 and "attempt 1 of 3" in err


@pytest.mark.parametrize(
    ("change", "given", "message"),
    [
        (lambda x: x["hardware"].update(cpu="another"), [], "other hardware"),
        (lambda x: x["hardware"].update(cores=999), [], "other hardware"),
        (lambda x: x["hardware"].update(gpu="H100"), [], "other hardware"),
        (lambda x: None, ["--ratio=0.1"], "its ratio is not given"),
        (lambda x: None, ["a.png"], "its images is drawn"),
        (lambda x: x.update(samples_ms=[]), [], "not a baseline"),
        (lambda x: x.update(format_version=2), [], "Upgrade"),
    ],
)
def test_a_baseline_that_does_not_fit_is_refused(bench, change, given, message):
    bench("--save", path := Path("base.json"), "--runs=3")
    change(saved := json.loads(path.read_text()))
    path.write_text(json.dumps(saved))
    status, out, err = bench(*given, "--baseline", path)
    assert (status, out) == (1, "") and message in err


def test_mistakes_lose_nothing(bench):
    before = Path("a.png").read_bytes()
    for given, message in {
        "--save=a.png": "left as it is",
        "--baseline=none.json": "Make one with --save",
        "--steps=2": "a decoder's option",
        "--runs=2": "at least 3",
        "--tolerance=15": "from 0 to 1",
        "none.jpg": "Cannot read none.jpg",
    }.items():
        status, _, err = bench(given)
        assert status == 1 and message in err
    assert Path("a.png").read_bytes() == before


def test_a_decoder_reports_how_far_fast_decoding_agrees(command, exported, clock):
    def report(folder, *given):
        return json.loads(command(main, "bench", folder, "--json", "--runs=3", *given)[1])

    exact = report(exported("mmada", max_pixels=128 * 128), "--length=2")
    assert list(exact["parts"]) == ["preprocessing", "image tokenizer", "decoder", "sampler"]
    assert exact["agreement"] is None
    assert 0 < report(exported("llada"), "--length=16", "--threshold=0.01")["agreement"] < 1
    assert report(exported("llada"), "--length=1", "--refresh=9")["agreement"] == 1


@pytest.mark.parametrize("on_gpu", DOUBLES[:1], indirect=True)
def test_on_a_gpu_the_totals_come_from_replayed_graphs(on_gpu, driver):
    engine = on_gpu("llava")
    report = run_bench(lambda: engine, runs=3)[0]
    assert list(report.parts) == list(COSTS) and driver.log.count("graph") >= 3
    assert report.gpu_bytes > 0 and "Test GPU" in report.hardware.gpu and not driver.depth


def test_the_fixture(exported, tmp_path):
    call = f"focus_bench({str(exported('llava'))!r}, baseline, ratio=0.5, runs=3)"
    (tmp_path / "test_latency.py").write_text(
        "import pytest\n"
        "@pytest.mark.parametrize('baseline', ['slow.json', 'fast.json', 'none.json'])\n"
        f"def test_latency(focus_bench, baseline): assert {call}.total.p95_ms"
    )

    def run(*options):
        command = [sys.executable, "-m", "pytest", "-vv", *options]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout

    assert "3 passed" in run("--focus-save")
    saved = json.loads((path := tmp_path / "none.json").read_text())
    path.unlink()
    for name, milliseconds in (("slow.json", 1e6), ("fast.json", 1e-6)):
        (tmp_path / name).write_text(json.dumps(saved | {"samples_ms": [milliseconds] * 3}))
    out = run()
    assert "[slow.json] PASSED" in out and "2 failed" in out
    assert "REGRESSION" in out and "Make one with --focus-save" in out
