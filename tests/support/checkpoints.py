"""Seeded random checkpoints in the real ones' layouts, at any size."""

import json
import re
import struct

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TINY_TEXT = {
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_hidden_layers": 3,
    "vocab_size": 320,
}
TINY_VISION = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
TINY_CLIP = TINY_VISION | {"num_hidden_layers": 6, "image_size": 112}
CLIP_L_336 = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_attention_heads": 16,
    "num_hidden_layers": 24,
    "image_size": 336,
}
VICUNA_7B = {"vocab_size": 32064}  # as in the real config, the rest is left to the defaults
TINY_LAYERS = {"source_layers": (1, 2), "focus_layers": (3, 4)}

LLAVA_NAMES = [
    ("^model.vision_tower.", "vision_tower.vision_model."),
    ("^model.multi_modal_projector.", "multi_modal_projector."),
    ("^model.language_model.", "language_model.model."),
    ("^lm_head.", "language_model.lm_head."),
]


def random_tensor(name, shape, random):
    """Logits get a deviation of 2, so attention is far from flat. Biases and norms all matter."""
    noise = torch.randn(shape, generator=random)
    if len(shape) == 1:
        is_gain = re.search(r"(norm\d?|_before|_after|ln_q|mlp1\.0)\.weight|(ls|lambda_)\d$", name)
        return 1 + 0.1 * noise if is_gain else 0.1 * noise
    if "position_embedding" in name:
        return 0.5 * noise
    is_output = re.search(r"out_proj|fc2|attn\.proj|projection_layer|down_proj", name)
    gain = 2**0.5 if re.search("[qk]_proj|qkv", name) else 0.5 if is_output else 1
    return noise * gain / noise[0].numel() ** 0.5


def write_shard(path, shapes, make, dtype=torch.float16):
    """A half-precision safetensors file. Where `make` gives None, a hole reads as zeros."""
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, shape in shapes.items():
        header[name] = {
            "dtype": "F16" if dtype == torch.float16 else "BF16",
            "shape": list(shape),
            "data_offsets": [end, end := end + 2 * shape.numel()],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name, shape in shapes.items():
            if (tensor := make(name, shape)) is not None:
                file.seek(8 + len(text) + header[name]["data_offsets"][0])
                file.write(tensor.to(dtype).view(torch.uint8).numpy().data)
        file.truncate(8 + len(text) + end)


def shapes_of(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(config)
    return {name: tensor.shape for name, tensor in model.state_dict().items()}


def write_llava(folder, vision=TINY_CLIP, text=TINY_TEXT, scales=None, seed=0):
    """As llava-hf/llava-1.5-7b-hf: three shards, of which the first holds the tower.

    `scales` multiplies the tensors whose names end in its keys. A large language model is zeros.
    """
    folder.mkdir(parents=True)
    side = vision["image_size"]
    write_json(
        folder / "config.json",
        {
            "architectures": ["LlavaForConditionalGeneration"],
            "model_type": "llava",
            "image_token_index": 259,
            "text_config": {"model_type": "llama", "max_position_embeddings": 4096, **text},
            "vision_config": {"model_type": "clip_vision_model", "patch_size": 14, **vision},
            "tie_word_embeddings": False,
            "torch_dtype": "float16",
        },
    )
    write_json(
        folder / "preprocessor_config.json",
        {
            "image_processor_type": "CLIPImageProcessor",
            "crop_size": {"height": side, "width": side},
            "size": {"shortest_edge": side},
            "resample": 3,
        },
    )
    shapes = {}
    for name, shape in shapes_of(folder).items():
        for old, new in LLAVA_NAMES:
            name = re.sub(old, new, name)
        shapes[name] = shape
    language = [name for name in shapes if name.startswith("language_model")]
    places = dict.fromkeys(shapes, 1)
    places |= {name: 1 + 3 * index // len(language) for index, name in enumerate(language)}
    places = {name: f"model-0000{shard}-of-00003.safetensors" for name, shard in places.items()}
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": places})
    random = torch.Generator().manual_seed(seed)

    def make(name, shape):
        if name in language and text is not TINY_TEXT:
            return None
        scale = next((s for end, s in (scales or {}).items() if name.endswith(end)), 1)
        return random_tensor(name, shape, random) * scale

    for shard in sorted(set(places.values())):
        write_shard(folder / shard, {n: s for n, s in shapes.items() if places[n] == shard}, make)
    return folder


def byte_tokenizer(*special, **options):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: n for n, token in enumerate(["<unk>", "<s>", "</s>", *alphabet])}
    core = Tokenizer(models.BPE(vocabulary, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(list(special))  # from 259
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", **options
    )


def add_llava_tokenizer(folder):
    """A byte tokenizer, with LLaVA's special tokens and the shape of its chat template."""
    tokenizer = byte_tokenizer("<image>", add_bos_token=True)
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil.from_pretrained(folder),
        tokenizer,
        patch_size=14,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template="USER: <image>\n{{ messages[0]['content'][1]['text'] }} ASSISTANT:",
    ).save_pretrained(folder)
    return folder


def write_smolvlm(folder, side=64, model_type="idefics3"):
    """As HuggingFaceTB/SmolVLM-256M-Instruct: one file. There is no tokenizer."""
    folder.mkdir(parents=True)
    vision = TINY_VISION | {"num_hidden_layers": 6, "image_size": side, "patch_size": 8}
    write_json(
        folder / "config.json",
        {
            "model_type": model_type,
            "scale_factor": 2,
            "pad_token_id": 2,
            "image_token_id": 259,
            "text_config": {"model_type": "llama", "pad_token_id": 2, **TINY_TEXT},
            "vision_config": vision,
        },
    )
    write_json(
        folder / "preprocessor_config.json",
        {
            "image_processor_type": {"idefics3": "Idefics3", "smolvlm": "SmolVLM"}[model_type]
            + "ImageProcessor",
            "max_image_size": {"longest_edge": side},
            "size": {"longest_edge": 4 * side},
            "resample": 1,
        },
    )
    random = torch.Generator().manual_seed(0)
    write_shard(
        folder / "model.safetensors",
        shapes_of(folder),
        lambda name, shape: random_tensor(name, shape, random),
    )
    return folder


def add_smolvlm_tokenizer(folder):
    """A byte tokenizer, with SmolVLM's special tokens and the shape of its chat template."""
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    marks = "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tiles
    transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil.from_pretrained(folder),
        byte_tokenizer(*marks),
        image_seq_len=16,
        chat_template="<s>User:<image>{{ messages[0].content[1].text }}<end_of_utterance>\nA:",
    ).save_pretrained(folder)
    return folder


def write_json(path, data):
    path.write_text(json.dumps(data))
