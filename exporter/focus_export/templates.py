"""Turn a prompt template into layout parts, so that no host has to render or know it."""

from typing import Any

from jinja2 import TemplateError

from focus_runtime import FocusError
from focus_runtime.decoding.prompt import Question, Tokens

STAND_IN = "\ue000"  # a private-use character, to find the question's place in the template

Parts = tuple[Tokens, Question, Tokens]


def chat_parts(tokenizer: Any) -> Parts:
    """One user's turn in the chat template, with the generation prompt."""

    def render(question: str) -> str:
        turn = {"role": "user", "content": question}
        return str(
            tokenizer.apply_chat_template([turn], add_generation_prompt=True, tokenize=False)
        )

    try:
        template = render(STAND_IN)
    except TemplateError as error:
        raise FocusError(f"The checkpoint's chat template fails: {error}.") from error
    return text_parts(tokenizer, template, trim=render(f" {STAND_IN}\n") == template)


def text_parts(tokenizer: Any, template: str, *, trim: bool = False, wrap: bool = False) -> Parts:
    """Cut at the added tokens on either side of STAND_IN, which no other token spans.

    `wrap` adds the tokens that the tokenizer puts around any text.
    """
    if template.count(STAND_IN) != 1:
        raise FocusError("The chat template does not show a user's message exactly once.")
    place = template.index(STAND_IN)
    encoded = tokenizer.backend_tokenizer.encode(template, add_special_tokens=wrap)
    own = [n for n, sequence in enumerate(encoded.sequence_ids) if sequence is not None]
    added = [n for n in own if encoded.ids[n] in tokenizer.added_tokens_decoder]
    left = max((n for n in added if encoded.offsets[n][1] <= place), default=None)
    right = min((n for n in added if encoded.offsets[n][0] > place), default=None)
    start, head = (0, own[0]) if left is None else (encoded.offsets[left][1], left + 1)
    end, tail = (
        (len(template), own[-1] + 1) if right is None else (encoded.offsets[right][0], right)
    )
    question = Question(template[start:place], template[place + len(STAND_IN) : end], trim)
    return Tokens(tuple(encoded.ids[:head])), question, Tokens(tuple(encoded.ids[tail:]))
