"""Make an encoder's prompt layout from its checkpoint's chat template, or else its family's."""

import logging
import re
from collections.abc import Iterable
from typing import Any

from focus_export.checkpoint import Checkpoint
from focus_export.families.conversation import Conversation
from focus_export.prompts import NoTemplateError, Prompts, load_processor
from focus_export.repository import loading
from focus_export.samples import scene
from focus_export.templates import STAND_IN
from focus_runtime import FocusError
from focus_runtime.decoding.prompt import Question
from focus_runtime.manifest import Shapes
from focus_runtime.pieces import EncoderLayout, Text, lay_out
from focus_runtime.preprocessing import Preprocessing, prepare

log = logging.getLogger(__name__)

SPECIAL = re.compile(r"<[^<>\s]+>")  # in the families' own conversations
QUESTION = " What is it?\n"


def prompt_layout(
    checkpoint: Checkpoint, image_processor: Any, preprocessing: Preprocessing, shapes: Shapes
) -> EncoderLayout | None:
    """Embeddings are of use without one, so a fault here does not end the export."""
    if (conversation := checkpoint.family.conversation) is None:
        return None
    merge = shapes.patches_per_side if shapes.any_size else None
    try:
        try:
            processor = load_processor(checkpoint, image_processor)
        except NoTemplateError:
            if not checkpoint.layout.has_usual_conversation:
                raise
            return _published(conversation, merge)
        with loading("its processor"):
            layout = _from_template(conversation, prompts := Prompts(processor), merge)
            _check(layout, prompts, preprocessing, shapes)
        return layout
    except FocusError as error:
        log.warning("The folder will have no prompt layout. %s", error)
        return None


def _published(conversation: Conversation, merge: int | None) -> EncoderLayout:
    log.info("With no chat template, the prompt layout is the family's published one")
    template = conversation.published.format(image=conversation.image_token, question=STAND_IN)
    special = set(SPECIAL.findall(template + conversation.start + conversation.end))
    return _cut(conversation, template, special, special, merge, add_start=True)


def _from_template(
    conversation: Conversation, prompts: Prompts, merge: int | None
) -> EncoderLayout:
    added = prompts.processor.tokenizer.added_tokens_decoder.values()
    return _cut(
        conversation,
        prompts.template,
        {token.content for token in added},
        {token.content for token in added if token.special},
        merge,
        add_start=prompts.adds_start,
        trim=prompts.trims,
    )


def _cut(
    conversation: Conversation,
    template: str,
    added: Iterable[str],
    special: Iterable[str],
    merge: int | None,
    *,
    add_start: bool,
    trim: bool = False,
) -> EncoderLayout:
    """The question takes the text around it, as far as the nearest `added` tokens."""
    opening, image, rest = template.partition(conversation.image_token)
    if not image or STAND_IN not in rest:
        raise FocusError(
            f"the chat template has no {conversation.image_token} before the question."
        )
    between, after = (conversation.end + rest).split(STAND_IN)
    start = max((between.rfind(x) + len(x) for x in added if x in between), default=0)
    end = min((after.find(x) for x in added if x in after), default=len(after))
    return EncoderLayout(
        add_start=add_start,
        opening=opening + conversation.start,
        tiles=conversation.tiles,
        image_end=between[:start],
        question=Question(between[start:], after[:end], trim),
        closing=after[end:],
        image_token=conversation.image_token,
        merge=merge,
        reserved=tuple(sorted(special)),
    )


def _check(
    layout: EncoderLayout, prompts: Prompts, preprocessing: Preprocessing, shapes: Shapes
) -> None:
    tiles = prepare(scene(), preprocessing, shapes.square_size)
    count = len(tiles.pixels) * shapes.outputs_for(shapes.tokens_for(tiles.grid))
    text = "".join(
        piece.text
        if isinstance(piece, Text)
        else layout.image_token * (piece.rows.stop - piece.rows.start)
        for piece in lay_out(layout, tiles.grid, count, QUESTION)
    )
    ours = prompts.processor.tokenizer.encode(text, add_special_tokens=layout.add_start)
    if ours != prompts.ids(scene(), tiles.grid, QUESTION):
        raise FocusError("it marks an image otherwise than its family does.")
