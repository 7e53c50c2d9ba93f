"""ONNX Runtime's CUDA provider, on our stream and buffers.

A run frees pinned memory from a host callback, which a capture from outside would replay. So an
encoder's stages are captured by ONNX Runtime itself, and the selection is a third graph between.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from focus_runtime.backends.base import Backend, TensorShapes, tensor_type
from focus_runtime.backends.gpu import GpuBackend
from focus_runtime.backends.gpu_decoder import GpuDecoder
from focus_runtime.backends.sessions import onnxruntime, session_options
from focus_runtime.cuda.device import Device, Handle, find_gpu
from focus_runtime.errors import UnavailableError
from focus_runtime.folder import Folder
from focus_runtime.manifest import STAGES, DecoderManifest, EncoderManifest
from focus_runtime.probe import proven

PROVIDER = "CUDAExecutionProvider"
INSTALL = "install the CUDA and cuDNN that it needs: `pip install 'onnxruntime-gpu[cuda,cudnn]'`."
NO_GRAPH = -1
MAX_GRAPHS = 64  # a session never frees a graph, so later changes of shape run without one


class OnnxRuntimeCuda(GpuBackend):
    name = "cuda"

    def __init__(self, folder: Folder[EncoderManifest], device: Device) -> None:
        self._bindings: list[
            _Binding
        ] = []  # assigned before what they depend on, so released first
        self._sessions: list[Any] = []
        super().__init__(folder.manifest, f"ONNX Runtime {onnxruntime().__version__}", device)
        options = {"exact": self.precision == "fp32", "captured": self._captures}
        self._sessions += [_session(folder.path / name, device, **options) for name in STAGES]
        self._graphs_made = 0
        self._graph_id = NO_GRAPH

    def _bind(self, shapes: TensorShapes, buffers: dict[str, Handle]) -> None:
        self._graph_id = NO_GRAPH
        self._bindings[:] = [
            _Binding(session, self._device, ports, shapes, buffers)
            for session, ports in zip(self._sessions, self.ports, strict=True)
        ]

    def _enqueue(self, select: Callable[[], None] | None, *, replay: bool) -> None:
        if replay and self._graph_id == NO_GRAPH and self._graphs_made < MAX_GRAPHS:
            self._graph_id = self._graphs_made = self._graphs_made + 1
        self._bindings[0].run(self._graph_id)
        if select and replay:
            self._replay(select)
        elif select:
            select()
        self._bindings[1].run(self._graph_id)


class OnnxRuntimeCudaDecoder(GpuDecoder):
    name = "cuda"

    def __init__(self, folder: Folder[DecoderManifest], device: Device) -> None:
        self._bindings: dict[str, _Binding] = {}  # released first, as in the encoder
        self._sessions: dict[str, Any] = {}
        super().__init__(folder.manifest, f"ONNX Runtime {onnxruntime().__version__}", device)
        for graph in folder.manifest.graphs:  # what is fp32 in these graphs is meant to be
            self._sessions[graph] = _session(
                folder.path / graph, device, exact=True, captured=False
            )

    def _bind(self, graph: str, shapes: TensorShapes) -> None:
        session, ports = self._sessions[graph], self.ports[graph]
        self._bindings[graph] = _Binding(session, self._device, ports, shapes, self._buffers)

    def _enqueue(self, graph: str) -> None:
        self._bindings[graph].run(NO_GRAPH)


def _session(path: Path, device: Device, *, exact: bool, captured: bool) -> Any:
    settings = {
        "user_compute_stream": str(int(device.stream)),
        "enable_cuda_graph": str(int(captured)),
        "use_tf32": str(int(not exact)),
    }
    try:
        # Or a provider that fails, at the start or later, is swapped for the CPU's.
        session = onnxruntime().InferenceSession(
            str(path), session_options(), providers=[(PROVIDER, settings)], enable_fallback=False
        )
    except Exception as error:  # its kinds have no base of their own
        if captured and "graph capture" in str(error):  # some node has no CUDA kernel
            return _session(path, device, exact=exact, captured=False)
        raise UnavailableError(
            f"ONNX Runtime cannot open {path.name} on its CUDA provider: {error}\n"
            f"If a library failed to load above, {INSTALL}"
        ) from error
    if PROVIDER not in session.get_providers():  # a library that is absent only gives a warning
        raise UnavailableError(
            f"ONNX Runtime could not start its CUDA provider. To fix it, {INSTALL}"
        )
    return session


class _Binding:
    """A session's tensors, on our buffers."""

    def __init__(
        self,
        session: Any,
        device: Device,
        ports: tuple[Sequence[str], Sequence[str]],
        shapes: TensorShapes,
        buffers: dict[str, Handle],
    ) -> None:
        self._session, self._device, self._binding = session, device, session.io_binding()
        inputs, outputs = (
            {n: (n, "cuda", 0, tensor_type(n), shapes[n], int(buffers[n])) for n in names}
            for names in ports
        )
        for tensor in inputs.values():
            self._binding.bind_input(*tensor)
        for tensor in outputs.values():
            self._binding.bind_output(*tensor)
        # An input that a CPU node reads is copied when it is bound, and not when the graph runs.
        places = zip(session.get_inputs(), session.get_input_memory_infos(), strict=True)
        self._copied = [inputs[port.name] for port, memory in places if memory.name != "Cuda"]

    def run(self, graph_id: int) -> None:
        if self._copied:
            self._device.synchronize()
        for tensor in self._copied:
            self._binding.bind_input(*tensor)
        options = onnxruntime().RunOptions()
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        options.add_run_config_entry("gpu_graph_id", str(graph_id))
        self._session.run_with_iobinding(self._binding, options)


def check_provider() -> None:
    find_gpu()
    if PROVIDER not in onnxruntime().get_available_providers():
        raise UnavailableError(
            "This ONNX Runtime has no CUDA provider. Its two wheels overwrite each other, so run "
            "`pip uninstall onnxruntime onnxruntime-gpu`, then "
            "`pip install 'onnxruntime-gpu[cuda,cudnn]'`."
        )


def load(folder: Folder[Any]) -> Backend:
    check_provider()
    with redirect_stdout(sys.stderr):  # it prints what it misses, and stdout is for results
        onnxruntime().preload_dlls()  # finds the CUDA and cuDNN that pip installed
    device = Device()
    with device.current():
        if isinstance(folder.manifest, DecoderManifest):
            return proven(folder, OnnxRuntimeCudaDecoder(folder, device))
        return proven(folder, OnnxRuntimeCuda(folder, device))
