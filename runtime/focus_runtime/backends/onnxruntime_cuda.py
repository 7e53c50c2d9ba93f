"""ONNX Runtime's CUDA provider, on our stream and buffers.

A run frees pinned memory from a host callback, which a capture from outside would replay. So an
encoder's stages are captured by ONNX Runtime itself, and the selection is a third graph between.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from focus_runtime.backends.base import Backend, TensorShapes, tensor_type
from focus_runtime.backends.gpu import GpuBackend
from focus_runtime.backends.gpu_decoder import GpuDecoder
from focus_runtime.backends.sessions import onnxruntime, session_options
from focus_runtime.cuda.device import Device, Handle, find_gpu
from focus_runtime.decoding import tensors
from focus_runtime.errors import UnavailableError
from focus_runtime.folder import Folder
from focus_runtime.manifest import STAGES, DecoderManifest, EncoderManifest
from focus_runtime.probe import proven

PROVIDER = "CUDAExecutionProvider"
NO_GRAPH = -1
MAX_GRAPHS = 64  # a session never frees a graph, so later changes of shape run without one


class OnnxRuntimeCuda(GpuBackend):
    name = "cuda"

    def __init__(self, folder: Folder[EncoderManifest], device: Device) -> None:
        self._bindings: list[Any] = []  # assigned before what they depend on, so released first
        self._sessions: list[Any] = []
        super().__init__(folder.manifest, f"ONNX Runtime {onnxruntime().__version__}", device)
        options = {"exact": self.precision == "fp32", "captured": self._captures}
        self._sessions += [_session(folder.path / name, device, **options) for name in STAGES]
        self._graphs_made = 0
        self._graph_id = NO_GRAPH

    def _bind(self, shapes: TensorShapes, buffers: dict[str, Handle]) -> None:
        self._graph_id = NO_GRAPH
        self._bindings[:] = [
            _binding(session, *ports, shapes, buffers)
            for session, ports in zip(self._sessions, self.ports, strict=True)
        ]

    def _enqueue(self, select: Callable[[], None] | None, *, replay: bool) -> None:
        if replay and self._graph_id == NO_GRAPH and self._graphs_made < MAX_GRAPHS:
            self._graph_id = self._graphs_made = self._graphs_made + 1
        options = _run_options(self._graph_id)
        self._sessions[0].run_with_iobinding(self._bindings[0], options)
        if select and replay:
            self._replay(select)
        elif select:
            select()
        self._sessions[1].run_with_iobinding(self._bindings[1], options)


class OnnxRuntimeCudaDecoder(GpuDecoder):
    name = "cuda"

    def __init__(self, folder: Folder[DecoderManifest], device: Device) -> None:
        self._bindings: dict[str, Any] = {}  # released first, as in the encoder
        self._sessions: dict[str, Any] = {}
        super().__init__(folder.manifest, f"ONNX Runtime {onnxruntime().__version__}", device)
        for graph in folder.manifest.graphs:  # what is fp32 in these graphs is meant to be
            self._sessions[graph] = _session(
                folder.path / graph, device, exact=True, captured=False
            )

    def _bind(self, graph: str, shapes: TensorShapes) -> None:
        ports = tensors.INPUTS[graph], tensors.OUTPUTS[graph]
        self._bindings[graph] = _binding(self._sessions[graph], *ports, shapes, self._buffers)

    def _enqueue(self, graph: str) -> None:
        self._sessions[graph].run_with_iobinding(self._bindings[graph], _run_options(NO_GRAPH))


def _session(path: Path, device: Device, *, exact: bool, captured: bool) -> Any:
    settings = {
        "user_compute_stream": str(int(device.stream)),
        "enable_cuda_graph": str(int(captured)),
        "use_tf32": str(int(not exact)),
    }
    session = onnxruntime().InferenceSession(
        str(path), session_options(), providers=[(PROVIDER, settings)]
    )
    # When the provider fails, at the start or later, ONNX Runtime moves to the CPU.
    session.disable_fallback()
    if PROVIDER not in session.get_providers():
        raise UnavailableError(
            "ONNX Runtime could not start its CUDA provider. Install the CUDA and cuDNN "
            "that it needs: `pip install 'onnxruntime-gpu[cuda,cudnn]'`."
        )
    return session


def _binding(
    session: Any,
    inputs: Sequence[str],
    outputs: Sequence[str],
    shapes: TensorShapes,
    buffers: dict[str, Handle],
) -> Any:
    binding = session.io_binding()
    for name in (*inputs, *outputs):
        bind = binding.bind_input if name in inputs else binding.bind_output
        bind(name, "cuda", 0, tensor_type(name), shapes[name], int(buffers[name]))
    return binding


def _run_options(graph_id: int) -> Any:
    options = onnxruntime().RunOptions()
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    options.add_run_config_entry("gpu_graph_id", str(graph_id))
    return options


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
    onnxruntime().preload_dlls()  # finds the CUDA and cuDNN that pip installed
    device = Device()
    with device.current():
        if isinstance(folder.manifest, DecoderManifest):
            return proven(folder, OnnxRuntimeCudaDecoder(folder, device))
        return proven(folder, OnnxRuntimeCuda(folder, device))
