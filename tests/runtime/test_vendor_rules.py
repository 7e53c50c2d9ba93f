"""Rules of CUDA and TensorRT that a run on a GPU would break only now and then."""

import weakref

import numpy as np

from focus_runtime.cuda.device import Device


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
