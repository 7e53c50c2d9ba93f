"""ONNX Runtime's CUDA provider, on our stream and buffers.

A run frees pinned memory from a host callback, which a capture from outside would replay. So each
stage is captured by ONNX Runtime itself, and the selection is a third graph between the two.
"""

from collections.abc import Callable
from typing import Any

from focus_runtime.backends.base import Backend
from focus_runtime.backends.gpu import INPUTS, OUTPUTS, GpuBackend, TensorShapes, tensor_type
from focus_runtime.backends.sessions import onnxruntime, session_options
from focus_runtime.cuda.device import Device, find_gpu
from focus_runtime.errors import UnavailableError
from focus_runtime.folder import Folder
from focus_runtime.manifest import STAGES
from focus_runtime.probe import proven

PROVIDER = "CUDAExecutionProvider"
NO_GRAPH = -1
MAX_GRAPHS = 64  # a session never frees a graph, so later changes of shape run without one


class OnnxRuntimeCuda(GpuBackend):
    name = "cuda"

    def __init__(self, folder: Folder, device: Device) -> None:
        self._bindings: list[Any] = []  # assigned before what they depend on, so released first
        self._sessions: list[Any] = []
        super().__init__(folder.manifest, f"ONNX Runtime {onnxruntime().__version__}", device)
        settings = {
            "user_compute_stream": str(int(device.stream)),
            "enable_cuda_graph": "1",
            "use_tf32": "0" if self.precision == "fp32" else "1",
        }
        for name in STAGES:
            session = onnxruntime().InferenceSession(
                str(folder.path / name), session_options(), providers=[(PROVIDER, settings)]
            )
            # When the provider fails, at the start or later, ONNX Runtime moves to the CPU.
            session.disable_fallback()
            if PROVIDER not in session.get_providers():
                raise UnavailableError(
                    "ONNX Runtime could not start its CUDA provider. Install the CUDA and cuDNN "
                    "that it needs: `pip install 'onnxruntime-gpu[cuda,cudnn]'`."
                )
            self._sessions.append(session)
        self._graphs_made = 0
        self._graph_id = NO_GRAPH

    def _set_shapes(self, shapes: TensorShapes) -> None:
        self._graph_id = NO_GRAPH
        self._bindings[:] = [session.io_binding() for session in self._sessions]
        for binding, inputs, outputs in zip(self._bindings, INPUTS, OUTPUTS, strict=True):
            for name in (*inputs, *outputs):
                bind = binding.bind_input if name in inputs else binding.bind_output
                bind(name, "cuda", 0, tensor_type(name), shapes[name], int(self._buffers[name]))

    def _enqueue(self, select: Callable[[], None] | None, *, repeated: bool) -> None:
        if repeated and self._graph_id == NO_GRAPH and self._graphs_made < MAX_GRAPHS:
            self._graph_id = self._graphs_made = self._graphs_made + 1
        options = onnxruntime().RunOptions()
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        options.add_run_config_entry("gpu_graph_id", str(self._graph_id))
        self._sessions[0].run_with_iobinding(self._bindings[0], options)
        if select and repeated:
            self._replay(select)
        elif select:
            select()
        self._sessions[1].run_with_iobinding(self._bindings[1], options)


def check_provider() -> None:
    find_gpu()
    if PROVIDER not in onnxruntime().get_available_providers():
        raise UnavailableError(
            "This ONNX Runtime has no CUDA provider. Its two wheels overwrite each other, so run "
            "`pip uninstall onnxruntime onnxruntime-gpu`, then "
            "`pip install 'onnxruntime-gpu[cuda,cudnn]'`."
        )


def load(folder: Folder) -> Backend:
    check_provider()
    onnxruntime().preload_dlls()  # finds the CUDA and cuDNN that pip installed
    device = Device()
    with device.current():
        return proven(folder, OnnxRuntimeCuda(folder, device))
