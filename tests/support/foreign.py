"""Focus masking on a plain transformers ViT, for checking what `focus-export onnx` makes of one."""

import torch
import transformers

from focus_export import reference
from focus_export.families.base import Family, Geometry
from focus_runtime.masking import Masking
from tests.support.checkpoints import random_tensor


class Plain(Family):
    """Its embeddings are the model's first output."""

    has_cls = True

    def layers(self, model):
        return [part for part in model.modules() if type(part).__name__.endswith("Layer")]

    def geometry(self, config):
        depth = config.num_hidden_layers
        return Geometry(depth, depth, 0, config.patch_size, config.hidden_size, self.has_cls)

    def stock_features(self, model, inputs):
        output = model(**inputs)[0]
        return output[:, None] if output.ndim == 2 else output


SIZES = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 3, "patch_size": 8}
PROCESSOR = transformers.BitImageProcessorPil(size={"shortest_edge": 72}, crop_size=64)
EXAMPLE = torch.zeros(1, 3, 64, 64)


def in_pytorch(model, processor, image, recipe):
    """Masked, and stock."""
    inputs = {"pixel_values": processor(images=[image], return_tensors="pt")["pixel_values"]}
    masked = reference.encode_masked(Plain(), model, inputs, recipe, Masking.checked_by(recipe))
    return masked, reference.encode_stock(Plain(), model, inputs)


def sharpened(model):
    """Seeded weights under which attention is far from flat."""
    random = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        weight.data = random_tensor(name.replace("lambda1", "lambda_1"), weight.shape, random)
    return model.eval()


def dinov2(attention="sdpa", registers=0):
    """Its table of positions is for another size, and is interpolated in the graph."""
    kind = "dinov2_with_registers" if registers else "dinov2"
    config = transformers.AutoConfig.for_model(kind, **SIZES, image_size=64 if registers else 80)
    config.num_register_tokens = registers
    return sharpened(transformers.AutoModel.from_config(config, attn_implementation=attention))


def saved(model, folder, example=EXAMPLE, *, dynamo=False, **options):
    folder.mkdir(exist_ok=True)
    PROCESSOR.save_pretrained(folder)
    path = folder / "model.onnx"
    torch.onnx.export(model, (example,), path, input_names=["x"], dynamo=dynamo, **options)
    return path
