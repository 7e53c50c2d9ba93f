"""Focus masking on a plain transformers ViT, for checking what `focus-export onnx` makes of one."""

import torch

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
