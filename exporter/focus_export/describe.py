"""Hand an engine's embeddings to the checkpoint's own language model."""

import inspect
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from transformers import PROCESSOR_MAPPING, AutoModelForImageTextToText, ProcessorMixin

from focus_export.checkpoint import Checkpoint
from focus_export.families import ONNX
from focus_export.opening import source_of
from focus_export.templates import STAND_IN
from focus_runtime import FocusError, load
from focus_runtime.folder import open_folder
from focus_runtime.images import read_image
from focus_runtime.manifest import EncoderManifest
from focus_runtime.masking import masking_for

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
    model: str | None = None,
    backend: str = "auto",
    **options: Any,
) -> Answers:
    """Greedy answers, with the method and without. `options` are those of `masking_for`."""
    picture = read_image(image)
    opened = open_folder(folder, EncoderManifest)
    manifest = opened.manifest
    masking = masking_for(manifest.recipe, **options)
    checkpoint = None if manifest.family == ONNX else source_of(manifest, model)
    if not isinstance(checkpoint, Checkpoint) or not checkpoint.layout.has_language_model:
        raise FocusError(
            f"transformers cannot load a language model from {manifest.source.model}. To describe, "
            "export from a checkpoint in transformers' own layout, such as a -hf one."
        )
    processor = _processor(checkpoint, manifest)
    checkpoint.check_is(manifest.source, checkpoint.fingerprint())
    ids = prompt_ids(processor, picture, prompt)
    context = checkpoint.config.text_config.max_position_embeddings
    if len(ids) + max_new_tokens > context:
        raise FocusError(
            f"The image and prompt take {len(ids)} tokens and the answer up to {max_new_tokens}, "
            f"but the language model holds {context}. Shorten --prompt or --max-new-tokens."
        )
    log.info("Encoding %s with and without masking", image)
    engine = load(opened, backend)
    results = [engine.encode(picture, **options), engine.encode(picture, strategy="none")]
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
            positions = {}
            if manifest.shapes.any_size:  # its language model gives each patch a row and a column
                grid = torch.tensor([[1, *result.grid]], device=input_ids.device)
                positions = {"image_grid_thw": grid, "mm_token_type_ids": places.int()}
            tokens = language_model.generate(
                input_ids=input_ids,
                inputs_embeds=embeddings,
                **positions,
                attention_mask=torch.ones_like(input_ids),
                do_sample=False,
                max_new_tokens=max_new_tokens,
            )
        answers.append(processor.decode(tokens[0, len(ids) :], skip_special_tokens=True).strip())
    return Answers(masking.ratio, *answers)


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


def _processor(checkpoint: Checkpoint, manifest: EncoderManifest) -> Any:
    if not any(map(checkpoint.file, TOKENIZER_FILES)):
        raise FocusError(f"{checkpoint.model} has no tokenizer. Give --model the whole checkpoint.")
    processor = checkpoint.pretrained(_without_video(PROCESSOR_MAPPING[type(checkpoint.config)]))
    if not getattr(processor, "chat_template", None):
        raise FocusError(f"{checkpoint.model} has no chat template. Add its chat_template.json.")
    processor.image_processor = checkpoint.image_processor(manifest.most_tiles, manifest.max_pixels)
    return processor


def _without_video(kind: Any) -> Any:
    """Leaves out an optional video processor: it needs torchvision, and nothing else here does."""
    video = inspect.signature(kind.__init__).parameters.get("video_processor")
    if video is None or video.default is not None:
        return kind
    parts = [part for part in kind.get_attributes() if part != "video_processor"]

    def initialise(self: Any, *given: Any, **options: Any) -> None:
        ProcessorMixin.__init__(self, *given[: len(parts)], **options)

    members = {"get_attributes": classmethod(lambda _: parts)}
    stills = type("Stills", (ProcessorMixin,), {"__init__": initialise})
    return type(kind.__name__, (kind, stills), members)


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
