"""Hand device memory to PyTorch, CuPy or JAX without a copy."""

import ctypes
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from focus_runtime.cuda.device import Handle

CUDA_DEVICE = (2, 0)  # kDLCUDA, and the first visible GPU

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Memory(SimpleNamespace):
    """The base of a view: it describes the memory to NumPy, and keeps it allocated."""


class DeviceArray:
    """fp32 on the GPU, for `torch.from_dlpack`. A NumPy view, never read, tracks its shape."""

    def __init__(self, view: np.ndarray) -> None:
        self._view = view
        self.shape, self.nbytes, self.address = view.shape, view.nbytes, view.ctypes.data

    @classmethod
    def over(cls, memory: Handle, shape: tuple[int, ...]) -> "DeviceArray":
        interface = {"version": 3, "typestr": "<f4", "shape": shape, "data": (int(memory), False)}
        return cls(np.asarray(_Memory(__array_interface__=interface, memory=memory)))

    def __getitem__(self, rows: slice) -> "DeviceArray":
        if not isinstance(rows, slice) or rows.step is not None:
            raise TypeError("Convert a DeviceArray with from_dlpack before indexing it.")
        return DeviceArray(self._view[rows])

    def reshape(self, *shape: int) -> "DeviceArray":
        return DeviceArray(self._view.reshape(shape))

    def __reduce__(self) -> NoReturn:
        """To pickle or copy the view, NumPy would read the GPU's address on the host, and crash."""
        raise TypeError("Convert a DeviceArray with from_dlpack before copying or pickling it.")

    def __dlpack_device__(self) -> tuple[int, int]:
        return CUDA_DEVICE

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: Any = None,
        dl_device: Any = None,
        copy: Any = None,
    ) -> Any:
        """The data is complete before `encode` returns, so no stream has to wait for it."""
        if copy or dl_device not in (None, CUDA_DEVICE):
            raise BufferError("A DeviceArray is shared on its own GPU only, never copied.")
        capsule = self._view.__dlpack__()
        # A DLTensor starts with its data pointer, and the device's type and number follow.
        device = _capsule_pointer(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)
        (ctypes.c_int32 * 2).from_address(device)[:] = list(CUDA_DEVICE)
        return capsule
