"""Rules of CUDA and TensorRT that a run on a GPU would break only now and then."""

import copy
import pickle
import weakref

import numpy as np
import pytest

from focus_runtime import load
from focus_runtime.build import build_engines
from focus_runtime.cuda.device import Device
from focus_runtime.cuda.dlpack import DeviceArray
from tests.support.pictures import picture


def test_an_uploaded_array_lives_until_the_wait(driver):
    device, array = Device(), np.arange(4, dtype=np.int32)
    source = weakref.ref(array)
    with device.current():
        device.upload(memory := device.allocate(array.nbytes), array)
        del array
        assert source() is not None
        device.synchronize()
    assert source() is None
    assert driver.view(memory, 4, np.int32).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("release", ["10.14.1.48", "10.7.0"])
def test_a_reissued_wheel_is_the_same_tensorrt(copied, empty_cache, install_tensorrt, release):
    install_tensorrt("tensorrt", f"{release}.post1")
    assert build_engines(folder := copied("llava")).version == release
    assert load(folder, "tensorrt").backend.description.startswith(f"TensorRT {release},")


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.deepcopy])
def test_the_host_never_reads_a_device_array(driver, duplicate):
    device = Device()
    with device.current():
        array = DeviceArray.over(device.allocate(16), (4,))
    with pytest.raises(TypeError, match="from_dlpack"):
        duplicate(array)


@pytest.mark.parametrize("on_gpu", ["tensorrt_rtx"], indirect=True)
def test_a_call_whose_capture_is_spoilt_runs_plainly(on_gpu, driver):
    engine = on_gpu("llava")
    expected = engine.encode(picture(), ratio=0.5).embeddings
    engine.encode(picture(), ratio=0.2)
    engine.encode(picture(seed=1), ratio=0.5)
    for spoilt in (True, False):
        driver.spoils_captures, driver.log = spoilt, []
        assert np.array_equal(engine.encode(picture(), ratio=0.5).embeddings, expected)
        assert "capture" in driver.log and ("graph" in driver.log) != spoilt
