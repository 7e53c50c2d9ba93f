"""Hand an engine's embeddings to the checkpoint's own language model."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from focus_export.checkpoint import Checkpoint
from focus_export.templates import STAND_IN
from focus_runtime import FocusError, load
from focus_runtime.folder import open_folder
from focus_runtime.images import read_image
from focus_runtime.manifest import EncoderManifest

log = logging.getLogger(__name__)

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


@dataclass(frozen=True)
class Answers:
    ratio: float
    masked: str
    unmasked: str

    def __str__(self) -> str:
        return (
            f"Without masking:\n{self.unmasked}\n\n"
            f"With focus masking (ratio {self.ratio}):\n{self.masked}"
        )


def describe(
    folder: Path,
    image: Path,
    prompt: str,
    *,
    max_new_tokens: int,
    ratio: float | None = None,
    model: str | None = None,
    backend: str = "auto",
) -> Answers:
    """Greedy answers, with the method and without."""
    picture = read_image(image)
    engine = load(open_folder(folder, EncoderManifest), backend)
    manifest = engine.manifest
    ratio = manifest.recipe.ratio if ratio is None else ratio
    checkpoint = Checkpoint.of(manifest, model)
    processor = _processor(checkpoint, manifest.most_tiles)
    checkpoint.check_is(manifest.source, checkpoint.fingerprint())
    ids = prompt_ids(processor, picture, prompt)
    context = checkpoint.config.text_config.max_position_embeddings
    if len(ids) + max_new_tokens > context:
        raise FocusError(
            f"The image and prompt take {len(ids)} tokens and the answer up to {max_new_tokens}, "
            f"but the language model holds {context}. Shorten --prompt or --max-new-tokens."
        )
    log.info("Encoding %s with and without masking", image)
    results = [engine.encode(picture, ratio=each) for each in (ratio, 0)]
    del engine

    log.info("Loading the language model of %s", checkpoint.model)
    language_model = _load_whole(checkpoint)
    input_ids = torch.tensor([ids], device=language_model.device)
    answers = []
    for result in results:
        with torch.inference_mode():
            embeddings = language_model.get_input_embeddings()(input_ids)
            places = input_ids == checkpoint.config.image_token_id
            if (wanted := int(places.sum())) != len(result.embeddings):
                raise FocusError(
                    f"The processor of {checkpoint.model} leaves {wanted} places for an image of "
                    f"{len(result.embeddings)} tokens. Check its processor_config.json."
                )
            embeddings[places] = torch.from_numpy(result.embeddings).to(embeddings)
            tokens = language_model.generate(
                inputs_embeds=embeddings,
                attention_mask=torch.ones_like(input_ids),
                do_sample=False,
                max_new_tokens=max_new_tokens,
            )
        answers.append(processor.decode(tokens[0], skip_special_tokens=True).strip())
    return Answers(ratio, *answers)


def prompt_ids(processor: Any, image: Image.Image, prompt: str) -> list[int]:
    """The chat template's tokens, in which a prompt that spells a special token stays text."""
    content = [{"type": "image"}, {"type": "text", "text": STAND_IN}]
    template = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
    )
    before, after = template.split(STAND_IN)
    tokenizer = processor.tokenizer
    has_bos = bool(tokenizer.bos_token) and before.startswith(tokenizer.bos_token)
    encoded = tokenizer(
        before + prompt + after, add_special_tokens=not has_bos, return_offsets_mapping=True
    )
    image_id = tokenizer.convert_tokens_to_ids(processor.image_token)
    added = tokenizer.added_tokens_decoder
    ids: list[int] = []
    for token, (start, end) in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True):
        in_prompt = len(before) < end and start < len(before) + len(prompt)
        if in_prompt and token in added and added[token].special:
            spelling = added[token].content
            ids += tokenizer.encode(spelling, add_special_tokens=False, split_special_tokens=True)
        elif token == image_id:
            expanded = processor(
                text=processor.image_token, images=[image], add_special_tokens=False
            )
            ids += map(int, expanded["input_ids"][0])
        else:
            ids.append(token)
    return ids


def _processor(checkpoint: Checkpoint, max_tiles: int) -> Any:
    if not any(map(checkpoint.file, TOKENIZER_FILES)):
        raise FocusError(f"{checkpoint.model} has no tokenizer. Give --model the whole checkpoint.")
    processor = checkpoint.pretrained(AutoProcessor)
    if not getattr(processor, "chat_template", None):
        raise FocusError(f"{checkpoint.model} has no chat template. Add its chat_template.json.")
    processor.image_processor = checkpoint.image_processor(max_tiles)
    return processor


def _load_whole(checkpoint: Checkpoint) -> Any:
    """On a CPU, fp32 is the fastest type for a model that is small enough to widen."""
    on_gpu = torch.cuda.is_available()
    small = checkpoint.config.text_config.hidden_size <= 2048
    dtype = torch.float32 if small and not on_gpu else "auto"
    model, report = checkpoint.pretrained(
        AutoModelForImageTextToText, dtype=dtype, output_loading_info=True
    )
    if report["missing_keys"]:
        raise FocusError(
            f"{checkpoint.model} lacks {min(report['missing_keys'])}. Give --model the whole "
            "checkpoint to describe with."
        )
    return model.to("cuda" if on_gpu else "cpu").eval()
