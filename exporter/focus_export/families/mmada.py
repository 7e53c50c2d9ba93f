"""MMaDA: LLaDA with MAGVIT-v2's codes in front of the chat."""

import math
import re
from collections import Counter
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import ChameleonVQVAEConfig
from transformers.models.chameleon.modeling_chameleon import ChameleonVQVAEEncoder

from focus_export.decoders.image_tokenizer import ImageTokenizerModule
from focus_export.families.llada import WithImages
from focus_export.repository import Repository, loading
from focus_export.templates import chat_parts
from focus_runtime import FocusError
from focus_runtime.decoding.prompt import Codes, Layout, Tokens
from focus_runtime.preprocessing import Cover, Preprocessing

MAGVIT = "showlab/magvitv2"
MAGVIT_FILES = ("pytorch_model.safetensors", "model.safetensors", "pytorch_model.bin")
UNDERSTANDING, IMAGE_START, IMAGE_END = 126089, 126084, 126085


class Magvit(ImageTokenizerModule):
    """Chameleon's encoder is the same network, but for a number of blocks that varies by level."""

    def __init__(self, files: Repository) -> None:
        super().__init__()
        found = files.tensors(lambda name: name.startswith("encoder."), MAGVIT_FILES)
        tensors = {name.removeprefix("encoder."): tensor for name, tensor in found.items()}
        # Its config.json names no sizes.
        firsts = (re.fullmatch(r"down\.(\d+)\.block\.\d+\.conv1\.weight", name) for name in tensors)
        depths = Counter(int(match[1]) for match in firsts if match)
        try:
            base, self.channels = (len(tensors[f"conv_{end}.weight"]) for end in ("in", "out"))
            widths = [
                len(tensors[f"down.{n}.block.0.conv1.weight"]) for n in range(max(depths) + 1)
            ]
        except (KeyError, ValueError) as error:
            raise FocusError(f"{files.model} is not MAGVIT-v2. Check --image-tokenizer.") from error
        config = ChameleonVQVAEConfig(
            base_channels=base,
            channel_multiplier=[width // base for width in widths],
            num_res_blocks=max(depths.values()),
            latent_channels=self.channels,
        )
        with torch.device("meta"), loading(files.model):
            self.encoder: Any = ChameleonVQVAEEncoder(config)
            self.encoder.quant_conv = torch.nn.Conv2d(self.channels, self.channels, 1)
        for level in range(len(widths)):
            for surplus in range(depths[level], config.num_res_blocks):
                self.encoder.set_submodule(f"down.{level}.block.{surplus}", torch.nn.Identity())
        self.stride, self.code_count = 2 ** (len(widths) - 1), 2**self.channels
        self.bits = torch.nn.Buffer(2.0 ** torch.arange(self.channels).flip(0)[:, None, None])
        self.fill(self.encoder, files, tensors)

    def latents(self, image: Tensor) -> Tensor:
        latents: Tensor = self.encoder.quant_conv(self.encoder((image - 0.5) / 0.5))
        return latents

    def codes(self, latents: Tensor) -> Tensor:
        return ((latents > 0).float() * self.bits).sum(0)


class Mmada(WithImages):
    name = "mmada"
    max_pixels = 512 * 512

    def check(self, decoder: Repository) -> None:
        if decoder.file("vqvae/config.json"):
            raise FocusError(f"{decoder.model} has Lumina's vqvae. Run `focus-export lumina`.")

    def layout(self, tokenizer: Any) -> Layout:
        if not tokenizer.chat_template:
            raise FocusError("MMaDA's prompt is its chat template, and this checkpoint has none.")
        image = Tokens((UNDERSTANDING, IMAGE_START)), Codes(len(tokenizer)), Tokens((IMAGE_END,))
        return Layout((*image, *chat_parts(tokenizer)))

    def image_tokenizer(
        self, decoder: Repository, model: str | None, revision: str | None = None
    ) -> ImageTokenizerModule:
        return Magvit(Repository(model or MAGVIT, revision, option="--image-tokenizer"))

    def preprocessing(self, max_pixels: int, stride: int) -> Preprocessing:
        side = math.isqrt(max_pixels) // stride * stride
        return Preprocessing(
            (Cover(side, side, round_offset=True),), Image.Resampling.BICUBIC.value
        )


FAMILY = Mmada()
