"""A result and a question in the forms that vLLM reads.

Prompts are chat messages, so that vLLM marks the image itself. Its placeholder is not the same for
every model, and for some it stands for the marks around the embeddings too.
"""

import base64
import io
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from focus_runtime.decoding.prompt import check_prompt
from focus_runtime.encoder import Encoder, Result
from focus_runtime.errors import FocusError
from focus_runtime.pieces import EncoderLayout

Json = dict[str, Any]

# The server's tokenizer, and vLLM itself, may reserve more than the layout lists.
TOKEN_SHAPE = re.compile(r"<[^<>\s]+>")


def content_part(engine: Encoder, result: Result) -> Json:
    """The image's part of a chat message."""
    return image_part(servable_layout(engine), result.embeddings, result.grid)


def chat_request(engine: Encoder, result: Result, question: str) -> Json:
    """The body for `/v1/chat/completions`, but for the model and the sampling."""
    return asking(engine.layout, content_part(engine, result), question)


def offline_input(engine: Encoder, result: Result, question: str) -> Json:
    """Keyword arguments for `LLM.chat`."""
    request = chat_request(engine, result, question)
    return {"messages": request.pop("messages"), "tokenization_kwargs": request}


def multi_modal_data(engine: Encoder, result: Result, tensor: Callable[[np.ndarray], Any]) -> Json:
    """For `LLM.generate`. `tensor` is `torch.from_numpy`: vLLM takes an array for pixels."""
    embeddings = _on_host(result.embeddings)
    if (grid := _grid(servable_layout(engine), result.grid)) is None:
        return {"image": tensor(embeddings[None])}
    return {"image": {"image_embeds": tensor(embeddings), "image_grid_thw": tensor(grid[None])}}


def servable_layout(engine: Encoder) -> EncoderLayout:
    if engine.layout.tiles is not None:
        raise FocusError(
            f"vLLM takes no image embeddings for {engine.manifest.family}: it needs the pixels to "
            "mark the tiles. Answer with transformers or llama.cpp."
        )
    return engine.layout


def image_part(layout: EncoderLayout, embeddings: object, grid: tuple[int, int]) -> Json:
    data: str | Json = _encoded(_on_host(embeddings))
    if (patches := _grid(layout, grid)) is not None:
        data = {"image_embeds": data, "image_grid_thw": _encoded(patches)}
    return {"type": "image_embeds", "image_embeds": data}


def asking(layout: EncoderLayout, image: Json, question: str) -> Json:
    check_question(layout, question)
    return {
        "messages": [{"role": "user", "content": [image, {"type": "text", "text": question}]}],
        "add_special_tokens": layout.add_start,  # vLLM's default would lose LLaVA's start token
    }


def check_question(layout: EncoderLayout, question: str) -> None:
    """vLLM tokenizes the template and the question as one text."""
    check_prompt(question)
    text = layout.question.before + question + layout.question.after
    if spelt := [x for x in layout.reserved if x in text] + TOKEN_SHAPE.findall(question):
        raise FocusError(
            f"vLLM could take {spelt[0][:40]!r} in the question for a special token. Take it out, "
            "or put a space inside it."
        )


def _grid(layout: EncoderLayout, grid: tuple[int, int]) -> np.ndarray | None:
    """Frames, rows and columns of patches, for a model that gives each embedding a place."""
    return np.array([1, *grid], np.int64) if layout.merge else None


def _on_host(embeddings: object) -> np.ndarray:
    if not isinstance(embeddings, np.ndarray):
        raise FocusError("vLLM takes embeddings from the host. Encode without on_device.")
    return embeddings


def _encoded(array: np.ndarray) -> str:
    file = io.BytesIO()
    np.save(file, array, allow_pickle=False)
    return base64.b64encode(file.getbuffer()).decode()
