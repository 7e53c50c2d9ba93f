"""Put the tests' doubles in the GPU's place, so that a rehearsal runs the same code."""

import pytest
import torch

from focus_runtime.cuda import device
from tests.support import fake_torch
from tests.support.fake_cuda import FakeDriver


def install_doubles() -> None:
    patch, driver = pytest.MonkeyPatch(), FakeDriver()
    real = torch.compile, torch.cuda.is_available
    patch.setattr(device, "load_driver", lambda: driver)
    for module in ("focus_export.targets", "focus_runtime.backends.pytorch"):
        patch.setattr(f"{module}.check_torch_gpu", device.find_gpu)
    fake_torch.install(driver, patch)
    torch.compile, torch.cuda.is_available = real  # compiling is rehearsed too, for the CPU
