"""Lumina-DiMOO: LLaDA with rows of a VQModel's codes after the question."""

from typing import Any

import torch
from PIL import Image
from torch import Tensor

from focus_export.decoders.image_tokenizer import ImageTokenizerModule
from focus_export.families.llada import WithImages
from focus_export.repository import Repository, loading
from focus_export.templates import STAND_IN, text_parts
from focus_runtime import FocusError
from focus_runtime.decoding.prompt import Codes, Layout, Tokens
from focus_runtime.preprocessing import Nearest, Preprocessing

# The model was trained on these very words.
SYSTEM = (
    "You are a multimodal model that can process both text and images. Answer the following "
    "question based on the provided images. Analyze each image and combine relevant details to "
    "answer."
)
IMAGE_START, ROW_END, IMAGE_END = 126349, 126084, 126350
ANSWER_START, ANSWER_END, CODE_OFFSET = 126354, 126355, 126356
CELL, MAX_ASPECT = 32, 4
VQ_FILES = ("vqvae/diffusion_pytorch_model.safetensors", "vqvae/diffusion_pytorch_model.bin")
VQ_PARTS = ("encoder.", "quant_conv.", "quantize.")


class Vq(ImageTokenizerModule):
    def __init__(self, files: Repository) -> None:
        from diffusers import VQModel  # slow to import, and only this family needs it

        super().__init__()
        with torch.device("meta"), loading(files.model):
            self.model: Any = VQModel.from_config(files.settings)
        del self.model.decoder, self.model.post_quant_conv
        self.stride = 2 ** (len(self.model.config.block_out_channels) - 1)
        self.code_count, self.channels = self.model.quantize.embedding.weight.shape
        self.fill(self.model, files, files.tensors(lambda n: n.startswith(VQ_PARTS), VQ_FILES))

    def latents(self, image: Tensor) -> Tensor:
        latents: Tensor = self.model.encode(image).latents
        return latents

    def codes(self, latents: Tensor) -> Tensor:
        book: Tensor = self.model.quantize.embedding.weight
        # The nearest entry. A latent's own length is the same for all of them.
        return (latents.permute(1, 2, 0) @ book.T - (book * book).sum(1) / 2).argmax(-1)

    def stock_codes(self, latents: Tensor) -> Tensor:
        codes: Tensor = self.model.quantize(latents[None])[2][2]
        return codes.reshape(latents.shape[1:])


class Lumina(WithImages):
    name = "lumina"
    model_types = ("llada",)
    max_pixels = 1024 * 1024

    def check(self, decoder: Repository) -> None:
        if "llm_vocab_size" in decoder.settings:
            raise FocusError(f"{decoder.model} has MMaDA's config. Run `focus-export mmada`.")

    def layout(self, tokenizer: Any) -> Layout:
        template = f"<system>{SYSTEM}</system><user>{STAND_IN}</user>"
        head, question, tail = text_parts(tokenizer, template, wrap=True)
        if question.after:
            raise FocusError("This tokenizer has no </user> token, so it is not Lumina's.")
        image = Tokens((IMAGE_START,)), Codes(CODE_OFFSET, (ROW_END,)), Tokens((IMAGE_END,))
        return Layout((head, question, *image, tail, Tokens((ANSWER_START,))), (ANSWER_END,))

    def end_ids(self, tokenizer: Any) -> list[int]:
        return [ANSWER_END]

    def image_tokenizer(
        self, decoder: Repository, model: str | None, revision: str | None = None
    ) -> ImageTokenizerModule:
        place = (model, revision) if model else (decoder.model, decoder.revision)
        return Vq(Repository(*place, config="vqvae/config.json", option="--image-tokenizer"))

    def preprocessing(self, max_pixels: int, stride: int) -> Preprocessing:
        """For each width in cells, the greatest height within the area, and those just below it."""
        cells = max_pixels // CELL**2
        sizes = tuple(
            (CELL * wide, CELL * high)
            for wide in range(cells, 0, -1)
            for high in range(max(cells // (wide + 1), 1), cells // wide + 1)
            if max(wide, high) <= MAX_ASPECT * min(wide, high)
        )
        return Preprocessing((Nearest(sizes),), Image.Resampling.BICUBIC.value)


FAMILY = Lumina()
