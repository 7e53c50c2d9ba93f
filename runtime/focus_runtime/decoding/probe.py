"""One pass with the source model's results, to hold a backend against."""

from dataclasses import dataclass

import numpy as np

from focus_runtime.backends.decoder import DecoderBackend
from focus_runtime.comparison import Distance, bounds, distance
from focus_runtime.decoding.tensors import Sizes
from focus_runtime.manifest import SAMPLER

Case = dict[str, np.ndarray]  # docs/engine-folder.md lists the arrays

# A code flips where two are nearly as close, so the latents are the fine check.
MIN_CODES = 0.9


@dataclass(frozen=True)
class Findings:
    distances: dict[str, Distance]
    codes: float | None  # the share that agree
    commits_agree: bool

    def failures(self, precision: str) -> list[str]:
        checks = {name: bounds(precision).admit(found) for name, found in self.distances.items()}
        checks |= {"codes": self.codes is None or self.codes >= MIN_CODES}
        checks |= {"sampler": self.commits_agree}
        return [name for name, passed in checks.items() if not passed]

    def rows(self) -> dict[str, object]:
        rows: dict[str, object] = {**self.distances}
        if self.codes is not None:
            rows["codes"] = f"{self.codes:.2%} agree"
        return rows | {"sampler": f"commits {'the same' if self.commits_agree else 'other'} tokens"}


def examine(backend: DecoderBackend, case: Case) -> Findings:
    """Each graph starts from the source model's input, so that near-ties do not carry over."""
    manifest, ids = backend.manifest, case["ids"]
    rows = np.flatnonzero(ids == manifest.mask_id)
    results, codes = {}, None
    with backend.turn():
        if manifest.image_tokenizer:
            backend.tokenize(case["pixels"])
            results["latents"] = backend.read("latents")[None]
            codes = float(np.mean(backend.read("codes") == case["codes"]))
        backend.forward([ids], [rows], case["shift"])
        results |= {name: backend.read(name) for name in ("logits", "activations")}
        backend.write(
            logits=case["logits"][None],
            counts=[np.sum(case["next_ids"] != ids)],
            temperature=[0],
            noise=np.zeros((len(rows), manifest.shapes.draws)),
            total=[0],
        )
        backend.run(SAMPLER, Sizes(length=len(ids), rows=len(rows)))
        commits_agree = np.array_equal(backend.read("ids")[0], case["next_ids"])
    distances = {name: distance(result, case[name][None]) for name, result in results.items()}
    return Findings(distances, codes, commits_agree)
