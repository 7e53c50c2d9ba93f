"""A folder's graph under `torch.compile`."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch
from torch._dynamo.exc import BackendCompilerFailed

from focus_runtime.errors import UnavailableError
from focus_runtime.torch_graphs.translation import translate


class CompiledGraph:
    """The first run compiles it for those shapes, and the first with others for any."""

    def __init__(self, path: Path, device: torch.device) -> None:
        graph = ir.load(path).graph
        self._inputs = [str(value.name) for value in graph.inputs]
        self._outputs = [str(value.name) for value in graph.outputs]
        self._module = torch.compile(translate(graph, device))

    def __call__(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        try:
            # cuDNN would otherwise compute an fp32 convolution in TF32.
            with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                results = self._module(*(tensors[name] for name in self._inputs))
        except BackendCompilerFailed as error:
            raise UnavailableError(
                f"torch.compile failed: {error.inner_exception}. It needs a C++ compiler, and "
                "Triton for a GPU. TORCHDYNAMO_DISABLE=1 runs without it, more slowly."
            ) from error
        return dict(zip(self._outputs, results, strict=True))

    def on_arrays(self, feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        # With plain strides, as each other kind would be compiled for anew.
        results = self({name: torch.tensor(x.ravel()).view(x.shape) for name, x in feeds.items()})
        return {name: result.contiguous().numpy() for name, result in results.items()}
