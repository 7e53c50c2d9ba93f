"""Decoders on the GPU backends: on strict doubles everywhere, and for real where there is a GPU."""

import gc
import itertools

import numpy as np
import pytest

from focus_runtime import MismatchError, load
from focus_runtime.build import build_engines
from focus_runtime.manifest import read_manifest
from tests.support.decoders import masked, random_bundle
from tests.support.fake_stage import DOUBLES
from tests.support.pictures import picture, relative_error


@pytest.mark.parametrize(
    "options",
    [{}, {"guidance": 2.0}, {"temperature": 0.8, "seed": 5}],
    ids=["greedy", "guided", "sampled"],
)
def test_a_padded_batch_equals_each_sequence_alone_on_the_cpu(exported, on_gpu, options):
    """Five sequences are more than two runs hold, and differ in their blocks and steps."""
    cpu, gpu = load(exported("llada"), "onnxruntime"), on_gpu("llada")
    batch = [
        masked(*sizes, seed)
        for seed, sizes in enumerate([(3, 9), (40, 2), (7, 0), (9, 17), (1, 5)])
    ]
    for seed in range(2):
        for engine in (cpu, gpu):
            engine.use_bundle(random_bundle(engine.manifest, seed))
        together = gpu.unmask(batch, steps=5, block=8, **options)
        for ids, filled in zip(batch, together, strict=True):
            assert np.array_equal(filled, cpu.unmask(ids, steps=5, block=8, **options))
    assert relative_error(gpu.activations(batch[:2]), cpu.activations(batch[:2])) < 1e-5


@pytest.mark.parametrize("on_gpu", ["cuda"], indirect=True)
def test_an_input_that_a_cpu_node_reads_is_fresh_at_each_step(exported, on_gpu, fake_onnxruntime):
    fake_onnxruntime.read_on_cpu |= {"counts", "rows"}
    expected = load(exported("llada"), "onnxruntime").unmask(masked(5, 7), steps=4)
    assert np.array_equal(on_gpu("llada").unmask(masked(5, 7), steps=4), expected)


def test_a_long_block_shrinks_as_it_fills(exported, on_gpu):
    ids = masked(5, 300)
    expected = load(exported("llada"), "onnxruntime").unmask(ids, steps=5, block=300)
    assert np.array_equal(on_gpu("llada").unmask(ids, steps=5, block=300), expected)


@pytest.mark.parametrize("on_gpu", DOUBLES, indirect=True)
def test_ids_stay_on_the_device_between_steps(on_gpu, driver):
    engine = on_gpu("llada")
    for _ in range(2):  # the second finds its buffers and shapes in place
        engine.unmask(masked(9, 16), steps=8)
        log, driver.log = driver.log, []
    steps = ["upload", "graph" if engine.backend.name == "torch" else "stage", "copy"] * 8
    assert [s for s, _ in itertools.groupby(log)] == [*steps, *["download", "wait"] * 2]
    assert driver.depth == 0
    del engine
    gc.collect()
    assert not driver.memory


@pytest.mark.parametrize(
    "on_gpu", ["tensorrt_rtx", "real tensorrt", "real cuda", "real torch"], indirect=True
)
@pytest.mark.parametrize(("family", "precision"), [("mmada", "bf16"), ("lumina", "fp16")])
def test_photo_to_text_in_half_precision(exported, on_gpu, family, precision):
    """TensorRT builds all three graphs, and the image tokenizer loses nothing."""
    cpu, gpu = load(exported(family), "onnxruntime"), on_gpu(family, precision)
    if gpu.backend.name == "tensorrt":
        built = [name.split(".")[0] for name in gpu.manifest.builds[0].stages]
        assert built == ["decoder", "sampler", "image_tokenizer"]
    pixels = cpu.prepare(picture())[:160, :256]
    codes = cpu.codes(pixels)
    assert np.mean(gpu.codes(pixels) == codes) > 0.99
    ids = cpu.prompter.sequence(codes, "Is there a dog?", 2)
    assert 1e-5 < relative_error(gpu.activations(ids), cpu.activations(ids)) < 0.03
    assert len(gpu.generate(picture(), "Is there a dog?", length=2).ids) == 2


@pytest.mark.parametrize("output", ["logits", "activations", "next_ids"])
def test_an_engine_that_computes_wrong_values_fails_the_probe(
    copied, install_tensorrt, driver, empty_cache, output
):
    folder = copied("llada", "tensorrt")
    before = read_manifest(folder)

    def corrupt(stage, addresses):
        if output in stage.outputs:
            driver.view(addresses[output], 1, stage.type_of(output))[0] += 3

    install_tensorrt().corrupt = corrupt
    with pytest.raises(
        MismatchError, match=f"probe failed.*{output.replace('next_ids', 'sampler')}"
    ):
        build_engines(folder)
    assert read_manifest(folder) == before
