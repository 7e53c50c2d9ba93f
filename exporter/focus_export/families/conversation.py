"""How a family's language model is shown an image and a question."""

from dataclasses import dataclass

from focus_runtime.pieces import TileMarks

VICUNA = (
    "A chat between a curious user and an artificial intelligence assistant. The assistant gives "
    "helpful, detailed, and polite answers to the user's questions. USER: {} ASSISTANT:"
)
CHAT_ML = (
    "<|im_start|>system\n{}<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)


@dataclass(frozen=True)
class Conversation:
    published: str  # with {image} and {question}, for a checkpoint that has no chat template
    image_token: str
    start: str = ""  # the processor puts this and the next two in the image token's place
    tiles: TileMarks | None = None
    end: str = ""
