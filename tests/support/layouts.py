"""Seeded random Qwen2.5-VL, InternVL2.5, Shikra and original LLaVA, in their published layouts."""

import re

import torch

from tests.support.checkpoints import (
    TINY_CLIP,
    TINY_TEXT,
    TINY_VISION,
    byte_tokenizer,
    random_tensor,
    shapes_of,
    write_json,
    write_shard,
)

TINY_QWEN = {
    "depth": 6,
    "hidden_size": 64,
    "intermediate_size": 100,
    "num_heads": 4,
    "fullatt_block_indexes": [2, 4],  # so that the source and focus layers have both kinds
}
QWEN_7B = {
    "depth": 32,
    "hidden_size": 1280,
    "intermediate_size": 3420,
    "num_heads": 16,
    "fullatt_block_indexes": [7, 15, 23, 31],
}
TINY_INTERN = TINY_VISION | {"num_hidden_layers": 6, "image_size": 112}
INTERN_300M = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_attention_heads": 16,
    "num_hidden_layers": 24,
    "image_size": 448,
}
QUESTION = "{{ messages[0]['content'][1]['text'] }} ASSISTANT:"


def random_tensors(shapes, scales=None):
    random = torch.Generator().manual_seed(0)
    return {
        name: random_tensor(name, torch.Size(shape), random)
        * next((s for end, s in (scales or {}).items() if name.endswith(end)), 1)
        for name, shape in shapes.items()
    }


def write_shards(folder, shards, suffix="safetensors"):
    """`shards` is a list of dicts of tensors."""
    stem = "model" if suffix == "safetensors" else "pytorch_model"
    places = {}
    for number, tensors in enumerate(shards, 1):
        name = f"{stem}-{number:05}-of-{len(shards):05}.{suffix}"
        places |= dict.fromkeys(tensors, name)
        if suffix == "bin":
            torch.save({key: tensor.half() for key, tensor in tensors.items()}, folder / name)
        else:
            shapes = {key: tensor.shape for key, tensor in tensors.items()}
            write_shard(folder / name, shapes, lambda key, _, t=tensors: t[key], torch.bfloat16)
    write_json(folder / f"{stem}.{suffix}.index.json", {"metadata": {}, "weight_map": places})


def write_qwen(folder, vision=TINY_QWEN, width=48, scales=None):
    """As Qwen/Qwen2.5-VL-7B-Instruct: a flat config, and `visual.*` in the first shard."""
    folder.mkdir(parents=True)
    text = TINY_TEXT | {"hidden_size": width}
    third = width // text["num_attention_heads"] // 6
    sections = [width // text["num_attention_heads"] // 2 - 2 * third, third, third]
    write_json(
        folder / "config.json",
        {
            "model_type": "qwen2_5_vl",
            **text,
            "bos_token_id": 1,
            "eos_token_id": 2,
            "image_token_id": 259,
            "vision_start_token_id": 260,
            "vision_end_token_id": 261,
            "video_token_id": 262,
            "rope_scaling": {"type": "mrope", "mrope_section": sections},
            "vision_config": vision
            | {"out_hidden_size": width, "in_chans": 3, "spatial_patch_size": 14},
        },
    )
    write_json(
        folder / "preprocessor_config.json",
        {
            "image_processor_type": "Qwen2VLImageProcessor",
            "processor_class": "Qwen2_5_VLProcessor",
            "min_pixels": 3136,
            "max_pixels": 12845056,
        },
    )
    special = ("<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>")
    byte_tokenizer(*special).save_pretrained(folder)
    template = "USER: <|vision_start|><|image_pad|><|vision_end|>" + QUESTION
    write_json(folder / "chat_template.json", {"chat_template": template})
    shapes = {
        name.replace("model.visual.", "visual.").replace("language_model.", ""): shape
        for name, shape in shapes_of(folder).items()
    }
    tensors = random_tensors(shapes, scales)
    tower = {name: tensors.pop(name) for name in shapes if name.startswith("visual.")}
    write_shards(folder, [tower, tensors])
    return folder


def linear(name, outputs, inputs):
    return {f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs,)}


def norm(name, width, bias=True):
    return {f"{name}.{part}": (width,) for part in ("weight", "bias")[: 1 + bias]}


def write_internvl(folder, vision=TINY_INTERN, width=48, *, like_6b=False):
    """As OpenGVLab/InternVL2_5-8B: the tower in the first shard, and the projector in the last.

    The names are those of the authors' modules. `like_6b` has the larger tower's RMS norms.
    """
    folder.mkdir(parents=True)
    tower = vision | {"patch_size": 14, "qkv_bias": not like_6b, "qk_normalization": like_6b}
    write_json(
        folder / "config.json",
        {
            "model_type": "internvl_chat",
            "auto_map": {"AutoConfig": "configuration_internvl_chat.InternVLChatConfig"},
            "llm_config": {"model_type": "internlm2", "hidden_size": width},
            "vision_config": tower | {"norm_type": "rms_norm" if like_6b else "layer_norm"},
            "force_image_size": vision["image_size"],
            "dynamic_image_size": True,
            "use_thumbnail": True,
            "max_dynamic_patch": 12,
            "ps_version": "v2",
        },
    )
    decoy = {"feature_extractor_type": "CLIPFeatureExtractor", "size": 448, "crop_size": 448}
    write_json(folder / "preprocessor_config.json", decoy)
    size, inner = vision["hidden_size"], vision["intermediate_size"]
    shapes = {
        "embeddings.class_embedding": (1, 1, size),
        "embeddings.position_embedding": (1, (vision["image_size"] // 14) ** 2 + 1, size),
        "embeddings.patch_embedding.weight": (size, 3, 14, 14),
        "embeddings.patch_embedding.bias": (size,),
    }
    layer = linear("attn.qkv", 3 * size, size) | linear("attn.proj", size, size)
    layer |= linear("mlp.fc1", inner, size) | linear("mlp.fc2", size, inner)
    layer |= norm("norm1", size, not like_6b) | norm("norm2", size, not like_6b)
    layer |= {"ls1": (size,), "ls2": (size,)}
    if like_6b:
        del layer["attn.qkv.bias"]
        layer |= norm("attn.q_norm", size, False) | norm("attn.k_norm", size, False)
    for number in range(vision["num_hidden_layers"]):
        shapes |= {f"encoder.layers.{number}.{name}": shape for name, shape in layer.items()}
    projector = norm("mlp1.0", 4 * size) | linear("mlp1.1", width, 4 * size)
    shards = [
        {f"vision_model.{name}": shape for name, shape in shapes.items()},
        {"language_model.model.tok_embeddings.weight": (8, width)},
        projector | linear("mlp1.3", width, width),
    ]
    write_shards(folder, [random_tensors(shard) for shard in shards])
    return folder


def write_internvl_hf(folder):
    """As OpenGVLab/InternVL2_5-8B-MPO-hf, whose processor's file has tiling off."""
    folder.mkdir(parents=True)
    write_json(
        folder / "config.json",
        {
            "model_type": "internvl",
            "image_token_id": 259,
            "image_seq_length": 16,
            "tie_word_embeddings": False,
            "text_config": {"model_type": "llama", **TINY_TEXT},
            "vision_config": TINY_INTERN | {"attention_bias": True},
        },
    )
    write_json(
        folder / "preprocessor_config.json",
        {
            "image_processor_type": "GotOcr2ImageProcessorFast",
            "size": {"height": 112, "width": 112},
            "crop_to_patches": False,
            "image_mean": [0.485, 0.456, 0.406],
            "image_std": [0.229, 0.224, 0.225],
        },
    )
    write_json(folder / "processor_config.json", {"image_seq_length": 16})
    roles = {
        "context_image_token": "<IMG_CONTEXT>",
        "start_image_token": "<img>",
        "end_image_token": "</img>",
        "video_token": "<video>",
    }
    byte_tokenizer(*roles.values(), extra_special_tokens=roles).save_pretrained(folder)
    (folder / "chat_template.jinja").write_text("USER: <IMG_CONTEXT>\n" + QUESTION)
    names = [("^model.language_model", "language_model.model"), ("^model.", "")]
    names.append(("^lm_head", "language_model.lm_head"))
    shapes = shapes_of(folder)
    for old, new in names:
        shapes = {re.sub(old, new, name): shape for name, shape in shapes.items()}
    write_shards(folder, [random_tensors(shapes)])
    return folder


def write_clip(folder, vision):
    """As openai/clip-vit-large-patch14-336: one `.bin` with both towers, and old-style settings."""
    folder.mkdir(parents=True)
    side, size, inner = vision["image_size"], vision["hidden_size"], vision["intermediate_size"]
    write_json(
        folder / "config.json", {"model_type": "clip", "vision_config": vision | {"patch_size": 14}}
    )
    settings = {"feature_extractor_type": "CLIPFeatureExtractor", "size": side, "crop_size": side}
    write_json(folder / "preprocessor_config.json", settings | {"resample": 3})
    tokens = (side // 14) ** 2 + 1
    shapes = norm("pre_layrnorm", size) | norm("post_layernorm", size)
    shapes |= {
        "embeddings.class_embedding": (size,),
        "embeddings.patch_embedding.weight": (size, 3, 14, 14),
        "embeddings.position_embedding.weight": (tokens, size),
    }
    layer = norm("layer_norm1", size) | norm("layer_norm2", size)
    layer |= linear("mlp.fc1", inner, size) | linear("mlp.fc2", size, inner)
    for kind in ("q", "k", "v", "out"):
        layer |= linear(f"self_attn.{kind}_proj", size, size)
    for number in range(vision["num_hidden_layers"]):
        shapes |= {f"encoder.layers.{number}.{name}": shape for name, shape in layer.items()}
    tensors = random_tensors({f"vision_model.{name}": shape for name, shape in shapes.items()})
    tensors["vision_model.embeddings.position_ids"] = torch.arange(tokens)[None]
    others = ("text_model.final_layer_norm.bias", "visual_projection.weight", "logit_scale")
    torch.save(tensors | dict.fromkeys(others, torch.ones(1)), folder / "pytorch_model.bin")
    return folder


def write_original(folder, family, vision=TINY_CLIP, width=48):
    """As liuhaotian/llava-v1.5-7b or shikras/shikra-7b-delta-v1, with its tower in `clip`."""
    settings = {
        "model_type": family,
        "hidden_size": width,
        "mm_hidden_size": vision["hidden_size"],
        "mm_vision_select_layer": -2,
        "mm_vision_tower": str(write_clip(folder / "clip", vision)),
        "use_mm_proj": True,
    }
    projector = linear("model.mm_projector", width, vision["hidden_size"])
    if family == "llava":
        settings |= {"mm_projector_type": "mlp2x_gelu", "image_aspect_ratio": "pad"}
        projector = linear("model.mm_projector.0", width, vision["hidden_size"])
        projector |= linear("model.mm_projector.2", width, width)
    write_json(folder / "config.json", settings)
    shards = [{"model.embed_tokens.weight": (8, width)}, projector | {"lm_head.weight": (8, width)}]
    write_shards(folder, [random_tensors(shard) for shard in shards], "bin")
    return folder
