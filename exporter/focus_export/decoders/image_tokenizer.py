"""An image tokenizer, as it is exported. It stays in fp32, as rounding would flip its codes."""

from abc import ABC, abstractmethod

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from focus_export.repository import Repository, fingerprint
from focus_export.tracing import to_onnx
from focus_passes import lower_opset, simplify
from focus_passes.lower_opset import OPSET
from focus_runtime.decoding.probe import Case
from focus_runtime.manifest import Source


class ImageTokenizerModule(torch.nn.Module, ABC):
    stride: int
    channels: int  # of the latents
    code_count: int
    source: Source

    @abstractmethod
    def latents(self, image: Tensor) -> Tensor:
        """From `[1, 3, height, width]`, 0 to 1, to `[1, channels, rows, columns]`."""

    @abstractmethod
    def codes(self, latents: Tensor) -> Tensor:
        """From `[channels, rows, columns]`, in a form that traces to a plain graph."""

    def stock_codes(self, latents: Tensor) -> Tensor:
        """The same through the library that defines the model, if one does."""
        return self.codes(latents)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:  # uint8 [height, width, 3]
        latents = self.latents(pixels.float().permute(2, 0, 1)[None] / 255)[0]
        return self.codes(latents).int(), latents

    def fill(self, module: torch.nn.Module, files: Repository, tensors: dict[str, Tensor]) -> None:
        """Give a module on the meta device its weights."""
        found, wanted = ({n: t.shape for n, t in s.items()} for s in (tensors, module.state_dict()))
        files.check_shapes(found, wanted)
        module.load_state_dict({n: t.float() for n, t in tensors.items()}, assign=True)
        self.source = Source(files.model, files.revision, fingerprint(tensors))
        self.eval().requires_grad_(False)

    def expected(self, pixels: np.ndarray) -> Case:
        with torch.inference_mode():
            latents = self(torch.tensor(pixels))[1]
            codes = self.stock_codes(latents).int()
        return {"pixels": pixels, "latents": latents.numpy(), "codes": codes.numpy()}

    def trace(self) -> ir.Model:
        example = torch.zeros(3 * self.stride, 5 * self.stride, 3, dtype=torch.uint8)
        axes = {0: "height", 1: "width"}
        model = to_onnx(self, {"pixels": example}, ["codes", "latents"], axes, OPSET)
        simplify(model)
        lower_opset(model)
        return model
