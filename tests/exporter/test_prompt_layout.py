"""The manifest's prompt layout, against each family's own processor."""

import json
import shutil

import numpy as np
import pytest
import torch

from focus_export.export import export
from focus_export.language_model import LanguageModel
from focus_runtime import FocusError, Text, load
from focus_runtime.folder import open_folder
from tests.support import checkpoints
from tests.support.pictures import picture

SIZES = [(64, 64), (220, 120), (60, 400), (333, 333), (900, 300)]
QUESTION = "Is there a dog?"


def tokens(engine, tokenizer, result, question):
    """Piece by piece, as a host does it. Gives the ids and their positions."""
    ids, positions, start = [], [], 0
    for number, piece in enumerate(engine.pieces(result, question)):
        if isinstance(piece, Text):
            first = number == 0 and engine.layout.add_start
            part = tokenizer.encode(
                piece.text, add_special_tokens=first, split_special_tokens=not piece.markup
            )
            places, extent = start + np.arange(len(part)), len(part)
        else:
            part = [tokenizer.convert_tokens_to_ids(engine.layout.image_token)] * len(
                result.embeddings[piece.rows]
            )
            places, extent = piece.positions(start), piece.extent
        ids, start = ids + part, start + extent
        positions.append(np.broadcast_to(places, (3, len(part))))
    return ids, np.concatenate(positions, axis=1)


@pytest.mark.parametrize(
    "name", ["llava", "qwen2.5-vl", "internvl hf", "smolvlm", "smolvlm one tile"]
)
def test_it_equals_the_processor_token_for_token(exported, name):
    options = {"max_tiles": 1} if "one" in name else {}
    engine = load(folder := exported(name.removesuffix(" one tile"), **options))
    language = LanguageModel(open_folder(folder))
    processor = language.prompts.processor
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}
    text = processor.apply_chat_template([turn], add_generation_prompt=True)
    for size in SIZES:
        result, theirs = (
            engine.encode(picture(*size)),
            processor(text=text, images=[picture(*size)], return_tensors="pt"),
        )
        ids, positions = tokens(engine, processor.tokenizer, result, QUESTION)
        assert ids == theirs["input_ids"][0].tolist()
        rows = [x.rows for x in engine.pieces(result, QUESTION) if not isinstance(x, Text)]
        assert np.array_equal(
            np.concatenate([result.embeddings[x] for x in rows]), result.embeddings
        )
        expected = torch.arange(len(ids)).expand(3, 1, -1)
        if name == "qwen2.5-vl":
            given = (theirs[key] for key in ("input_ids", "mm_token_type_ids", "image_grid_thw"))
            expected, _ = language.model.model.get_rope_index(*given)
        assert np.array_equal(positions, expected[:, 0])
    spelt = f"{engine.layout.image_token} {{row}} </s>"
    assert tokens(engine, processor.tokenizer, result, spelt)[0] == language.prompts.ids(
        picture(*size), result.grid, spelt
    )


@pytest.mark.parametrize(
    ("name", "texts"),
    [
        ("shikra", ["questions. USER: <im_start>", "<im_end>", " Why? ASSISTANT:"]),
        ("llava original", ["questions. USER: ", "\nWhy? ASSISTANT:"]),
        ("internvl", ["user\n<img>", "</img>", "\nWhy?", "<|im_end|>\n<|im_start|>assistant\n"]),
    ],
)
def test_a_checkpoint_with_no_template_gets_the_published_one(exported, name, texts):
    engine = load(exported(name))
    opening, _, *rest = engine.pieces(engine.encode(picture()), "Why?")
    assert opening.text.endswith(texts[0]) and [piece.text for piece in rest] == texts[1:]
    assert ["Why" in piece.text for piece in rest] == [not piece.markup for piece in rest]


@pytest.mark.parametrize(
    ("name", "file", "change"),
    [
        ("llava", "processor_config.json", {"num_additional_image_tokens": 0}),
        ("llava", "processor_config.json", {"patch_size": None}),
        ("internvl", "config.json", {"template": "phi3-chat"}),
    ],
)
def test_a_layout_that_may_be_wrong_is_left_out(
    models, tmp_path, no_gpu, caplog, name, file, change
):
    model = shutil.copytree(models[name], tmp_path / "model")
    checkpoints.write_json(model / file, json.loads((model / file).read_text()) | change)
    export(name, tmp_path / "engine", model=str(model), verify=False, **checkpoints.TINY_LAYERS)
    engine = load(tmp_path / "engine")
    assert "will have no prompt layout" in caplog.text
    with pytest.raises(FocusError, match="no prompt layout"):
        engine.pieces(engine.encode(picture()), QUESTION)
