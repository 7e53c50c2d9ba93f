"""What an encoder and a decoder on a GPU have in common."""

from focus_runtime.backends.base import Backend
from focus_runtime.cuda.device import Device


class OnDevice(Backend):
    on_gpu = True
    _device: Device

    def gpu_bytes(self) -> int:
        with self._device.current():
            return self._device.used_bytes()

    def _wait(self) -> None:
        with self._device.current():
            self._device.synchronize()
