"""Focus masking together with visual contrastive decoding (VCD; Leng et al., 2024).

    python examples/contrastive_decoding.py engine/ photo.jpg --prompt "Is there a dog?"

VCD favours the tokens that are likelier for the image than for a noisy copy of it. It is an
ordinary logits processor, and both passes see their image through the engine.
"""

import argparse
import math
from typing import Any

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor, LogitsProcessor

import focus_runtime
from focus_export.bridge import attach
from focus_runtime.images import read_image


class Contrast(LogitsProcessor):
    """For greedy search or sampling. `noisy` are the processor's inputs, with noisy pixels."""

    def __init__(
        self, model: Any, noisy: dict[str, Any], alpha: float = 1, beta: float = 0.1
    ) -> None:
        self._model, self._noisy, self._alpha, self._beta = model, noisy, alpha, beta
        self._cache = None

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        given = self._noisy if self._cache is None else {"input_ids": input_ids[:, -1:]}
        outputs = self._model(**given, cache=self._cache, use_cache=True, logits_to_keep=1)
        self._cache = outputs.cache
        contrasted = (1 + self._alpha) * scores - self._alpha * outputs.logits[:, -1]
        implausible = scores < scores.amax(dim=1, keepdim=True) + math.log(self._beta)
        return contrasted.masked_fill(implausible, -math.inf)


def with_noise(pixels: torch.Tensor, step: int = 500) -> torch.Tensor:
    """Forward diffusion on VCD's schedule."""
    betas = 1e-5 + (5e-3 - 1e-5) * torch.linspace(-6, 6, 1000).sigmoid()
    signal = (1 - betas[: step + 1]).prod()
    return signal.sqrt() * pixels + (1 - signal).sqrt() * torch.randn_like(pixels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine")
    parser.add_argument("image")
    parser.add_argument("--prompt", default="Describe this image in detail.")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--alpha", type=float, default=1, help="0 turns the contrast off")
    arguments = parser.parse_args()

    engine = focus_runtime.load(arguments.engine)
    source = engine.manifest.source
    processor = AutoProcessor.from_pretrained(source.model, revision=source.revision)
    model = AutoModelForImageTextToText.from_pretrained(source.model, revision=source.revision)
    bridge = attach(model.to("cuda" if torch.cuda.is_available() else "cpu"), engine)

    turn = {
        "role": "user",
        "content": [{"type": "image"}, {"type": "text", "text": arguments.prompt}],
    }
    text = processor.apply_chat_template([turn], add_generation_prompt=True)
    inputs = processor(text=text, images=[read_image(arguments.image)], return_tensors="pt").to(
        model.device
    )
    torch.manual_seed(0)
    noisy = {**inputs, "pixel_values": with_noise(inputs["pixel_values"])}
    bridge.clips = True  # the noise takes some pixels past black or white
    tokens = model.generate(
        **inputs,
        logits_processor=[Contrast(model, noisy, arguments.alpha)],
        do_sample=False,
        max_new_tokens=arguments.max_new_tokens,
    )
    print(
        processor.decode(
            tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True
        ).strip()
    )


if __name__ == "__main__":
    main()
