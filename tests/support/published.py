"""The sampler and UVC as their papers state them, in eager PyTorch: all logits, fp64 softmax."""

import torch
from transformers import LlamaForCausalLM

from focus_export.decoders.source import DecoderSource


class Published:
    def __init__(self, folder, dtype=torch.float32):
        source = DecoderSource("llada", str(folder))
        weights = {name: source.tensor(name) for name in source.skeleton().state_dict()}
        self.model = LlamaForCausalLM.from_pretrained(
            None, config=source.config, state_dict=weights, dtype=dtype
        ).eval()
        self.mask_id = source.mask_id

    @torch.inference_mode()
    def logits(self, ids, answer, shift=None):
        """`ids` is `[batch, length]`, unpadded."""
        shifted = (answer & (ids == self.mask_id))[..., None]
        hooks = [
            layer.self_attn.o_proj.register_forward_pre_hook(
                lambda _, inputs, row=row: inputs[0] + shifted * row.flatten().to(inputs[0])
            )
            for layer, row in zip(
                self.model.model.layers, () if shift is None else torch.tensor(shift), strict=False
            )
        ]
        everything = torch.zeros(1, 1, 1, ids.shape[1], dtype=self.model.dtype)
        try:
            return self.model(ids, attention_mask=everything, use_cache=False).logits
        finally:
            for hook in hooks:
                hook.remove()

    @torch.inference_mode()
    def step(self, ids, answer, end, count, shift=None, guidance=0):
        """Commit `count` of the masks before `end`, in place."""
        if guidance:
            both = torch.stack([ids, torch.where(answer, ids, self.mask_id)])
            given, free = self.logits(both, answer, shift)
            logits = free + (guidance + 1) * (given - free)
        else:
            logits = self.logits(ids[None], answer, shift)[0]
        probabilities = logits.double().softmax(-1)
        logits[:, self.mask_id] = -torch.inf
        tokens = logits.argmax(-1)
        confidence = probabilities.gather(1, tokens[:, None])[:, 0]
        confidence[ids != self.mask_id] = confidence[end:] = -1
        chosen = confidence.topk(count).indices
        ids[chosen] = tokens[chosen]

    def unmask(self, ids, schedule, block, shift=None, guidance=0):
        """`schedule` lists each block's counts."""
        ids = torch.tensor(ids).long()
        answer = ids == self.mask_id
        first = int(answer.nonzero()[0])
        for number, counts in enumerate(schedule, 1):
            for count in counts:
                self.step(ids, answer, first + number * block, count, shift, guidance)
        return ids.numpy()
