"""Seeded random MMaDA and Lumina checkpoints, with the real layouts and special-token ids."""

import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from focus_runtime.bundle import Bundle, Head, Scale, Uvc
from tests.support.checkpoints import random_tensor, write_json, write_shard

BOS, EOS, MASK = 126080, 126081, 126336
HEADER_START, HEADER_END, END_OF_TURN = 126346, 126347, 126348
SYSTEM, SYSTEM_END, USER, USER_END = range(126332, 126336)
TINY = {"d_model": 32, "n_heads": 2, "n_layers": 2, "mlp_hidden_size": 64, "vocab_size": 134656}
TEXT_ONLY = TINY | {"n_layers": 3, "vocab_size": 700, "mask_token_id": 690, "eos_token_id": 691}
MMADA_8B = TINY | {"d_model": 4096, "n_heads": 32, "n_layers": 32, "mlp_hidden_size": 12288}
TINY_MAGVIT = {"widths": (32, 32, 32, 32, 64), "depths": (1, 1, 2, 1, 2)}
MAGVIT = {"widths": (128, 256, 256, 512, 512), "depths": (4, 3, 4, 3, 4)}
TINY_VQ = {"block_out_channels": (8, 8, 8, 16, 16), "norm_num_groups": 4, "layers_per_block": 1}
SHARD_BYTES = 5 * 10**9
CHAT = (
    "{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n"
    "{{ m.content | trim }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)


def write_decoder(folder, sizes=TEXT_ONLY, model_type="llada", scales=None, seed=0):
    """bf16, in shards of up to 5 GB. `scales` multiplies tensors whose names end in its keys."""
    folder.mkdir(parents=True)
    config = {
        "model_type": model_type,
        "auto_map": {"AutoConfig": "configuration_llada.LLaDAConfig"},
        "block_type": "llama",
        "rope_theta": 500000.0,
        "mask_token_id": MASK,
        "eos_token_id": EOS,
        "embedding_size": sizes["vocab_size"],
        **sizes,
    }
    write_json(folder / "config.json", config)
    width, inner, vocabulary = sizes["d_model"], sizes["mlp_hidden_size"], sizes["vocab_size"]
    block = {
        **dict.fromkeys(("attn_norm", "ff_norm"), (width,)),
        **dict.fromkeys(("q_proj", "k_proj", "v_proj", "attn_out"), (width, width)),
        **dict.fromkeys(("ff_proj", "up_proj"), (inner, width)),
        "ff_out": (width, inner),
    }
    shapes = {
        "wte": (vocabulary, width),
        "ln_f": (width,),
        **{f"blocks.{n}.{k}": s for n in range(sizes["n_layers"]) for k, s in block.items()},
        "ff_out": (vocabulary, width),
    }
    shards = [{}]
    for name, shape in shapes.items():
        if 2 * sum(s.numel() for s in [*shards[-1].values(), torch.Size(shape)]) > SHARD_BYTES:
            shards.append({})
        shards[-1][f"model.transformer.{name}.weight"] = torch.Size(shape)
    random = torch.Generator().manual_seed(seed)
    scales = {"wte.weight": width**0.5, "transformer.ff_out.weight": 3, **(scales or {})}

    def make(name, shape):
        scale = next((s for end, s in scales.items() if name.endswith(end)), 1)
        return random_tensor(name.replace("ln_f", "norm"), shape, random).mul_(scale)

    places = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_shard(folder / file, shard, make, torch.bfloat16)
        places |= dict.fromkeys(shard, file)
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": places})
    return folder


def add_tokenizer(folder, chat=CHAT):
    """Bytes, a few merges, and words that only the model writes, up to LLaDA's added tokens."""
    merges = [("Ċ", "Ċ"), ("ĊĊ", "Ċ"), ("Ġ", "a"), ("d", "o"), ("do", "g"), ("I", "s")]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokens += [f"Ġw{number}" for number in range(len(tokens), BOS)]
    core = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, merges))
    core.normalizer = normalizers.NFC()
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    roles = {SYSTEM: "<system>", SYSTEM_END: "</system>", USER: "<user>", USER_END: "</user>"}
    names = roles | {
        BOS: "<|startoftext|>",
        EOS: "<|endoftext|>",
        MASK: "<|mdm_mask|>",
        HEADER_START: "<|start_header_id|>",
        HEADER_END: "<|end_header_id|>",
        END_OF_TURN: "<|eot_id|>",
    }
    core.add_tokens(
        [
            AddedToken(names.get(n, f"<|reserved_{n}|>"), special=n not in roles, normalized=False)
            for n in range(BOS, END_OF_TURN + 1)
        ]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token=names[BOS], eos_token=names[EOS], chat_template=chat
    ).save_pretrained(folder)
    return folder


def write_magvit(folder, widths=TINY_MAGVIT["widths"], depths=TINY_MAGVIT["depths"]):
    """As showlab/magvitv2, whose decoder is not exported."""
    shapes = {}

    def layer(name, *shape):
        shapes.update({f"{name}.weight": shape, f"{name}.bias": shape[:1]})

    def block(name, narrow, wide):
        for number, width in ((1, narrow), (2, wide)):
            layer(f"{name}.norm{number}", width)
            layer(f"{name}.conv{number}", wide, width, 3, 3)
        if narrow != wide:
            layer(f"{name}.nin_shortcut", wide, narrow, 1, 1)

    layer("encoder.conv_in", last := widths[0], 3, 3, 3)
    for level, (width, depth) in enumerate(zip(widths, depths, strict=True)):
        for number in range(depth):
            block(f"encoder.down.{level}.block.{number}", last, last := width)
        if level < len(widths) - 1:
            layer(f"encoder.down.{level}.downsample.conv", width, width, 3, 3)
    for number in (1, 2):
        block(f"encoder.mid.block_{number}", last, last)
    for name in ("q", "k", "v", "proj_out"):
        layer(f"encoder.mid.attn_1.{name}", last, last, 1, 1)
    layer("encoder.mid.attn_1.norm", last)
    layer("encoder.norm_out", last)
    layer("encoder.conv_out", 13, last, 3, 3)
    layer("encoder.quant_conv", 13, 13, 1, 1)
    layer("decoder.conv_in", 4, 13, 3, 3)
    folder.mkdir(parents=True)
    write_json(folder / "config.json", {"_class_name": "MAGVITv2"})
    random = torch.Generator().manual_seed(0)
    tensors = {
        n: random_tensor(n.replace("norm_out", "norm"), s, random) for n, s in shapes.items()
    }
    save_file(tensors, folder / "pytorch_model.safetensors")
    return folder


def write_vq(folder, **sizes):
    """diffusers' own model and files. The codebook is spread as the latents are."""
    from diffusers import VQModel

    torch.manual_seed(0)
    model = VQModel(
        down_block_types=("DownEncoderBlock2D",) * 5,
        up_block_types=("UpDecoderBlock2D",) * 5,
        **{"latent_channels": 8, "num_vq_embeddings": 8192, "mid_block_add_attention": False}
        | TINY_VQ
        | sizes,
    )
    torch.nn.init.normal_(model.quantize.embedding.weight, std=0.3)
    model.save_pretrained(folder / "vqvae")
    return folder


def write_mmada(root, sizes=TINY, magvit=TINY_MAGVIT):
    """The options that export it."""
    model = add_tokenizer(write_decoder(root / "mmada", sizes, "mmada"))
    return {"model": str(model), "image_tokenizer": str(write_magvit(root / "magvit", **magvit))}


def write_lumina(root):
    return {"model": str(write_vq(add_tokenizer(write_decoder(root / "lumina", TINY, seed=1))))}


def masked(prompt_length, masks, seed=0, closing=()):
    """Ids for the model with no tokenizer."""
    prompt = np.random.default_rng(seed).integers(TEXT_ONLY["mask_token_id"], size=prompt_length)
    return np.array([*prompt, *[TEXT_ONLY["mask_token_id"]] * masks, *closing])


def random_bundle(manifest, seed=0, strength=1.0):
    """Shifts for every head."""
    layers, heads, size = manifest.shapes.shift
    directions = np.random.default_rng(seed).normal(0, size**-0.5, (layers, heads, size))
    chosen = tuple(
        Head(*at, 2.0, tuple(directions[at].tolist())) for at in np.ndindex(layers, heads)
    )
    uvc = Uvc(strength, (Scale("global", 100, chosen, ((0.9,) * heads,) * layers, 0.6),))
    return Bundle(family=manifest.family, source=manifest.source, data={}, uvc=uvc)
