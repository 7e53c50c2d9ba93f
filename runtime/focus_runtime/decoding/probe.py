"""One pass with the source model's results, to hold a backend against."""

from dataclasses import dataclass

import numpy as np

from focus_runtime.backends.decoder import DecoderBackend
from focus_runtime.comparison import FULL, HALF, Distance, distance
from focus_runtime.decoding.tensors import Sizes
from focus_runtime.manifest import SAMPLER

Case = dict[str, np.ndarray]  # docs/engine-folder.md lists the arrays

# A code flips where two are nearly as close, so the latents are the fine check.
MIN_CODES = 0.9
# A trained decoder can magnify rounding eighty times, so no one bound suits all. These are four
# times each half type's rounding; fp32's also covers that of long sums.
ROUNDING = {"fp32": 4e-6, "fp16": 2e-3, "bf16": 1.6e-2}
# The source model gets the same integer weights, but a backend may round what they multiply.
ROUNDING |= dict.fromkeys(("int8", "int4"), ROUNDING["bf16"])
MOST_ERROR = 0.5  # unrelated results are 1.4 apart


@dataclass(frozen=True)
class Findings:
    distances: dict[str, Distance]
    allowed: dict[str, float]  # relative errors
    codes: float | None  # the share that agree
    commits_agree: bool

    def failures(self) -> list[str]:
        checks = {
            name: d.relative_error <= self.allowed[name] for name, d in self.distances.items()
        }
        checks |= {"codes": self.codes is None or self.codes >= MIN_CODES}
        checks |= {"sampler": self.commits_agree}
        return [name for name, passed in checks.items() if not passed]

    def rows(self) -> dict[str, object]:
        rows: dict[str, object] = {
            name: f"relative error {found.relative_error:.1e}, of {self.allowed[name]:.1e} allowed"
            for name, found in self.distances.items()
        }
        if self.codes is not None:
            rows["codes"] = f"{self.codes:.2%} agree"
        return rows | {"sampler": f"commits {'the same' if self.commits_agree else 'other'} tokens"}


def allowed_error(precision: str, gain: float) -> float:
    """The precision's usual bound, or more where the source model is as sensitive to rounding."""
    usual = FULL if precision == "fp32" else HALF
    return max(usual.relative_error, min(gain * ROUNDING[precision], MOST_ERROR))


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
            threshold=[np.inf],
        )
        backend.run(SAMPLER, Sizes(length=len(ids), rows=len(rows)))
        commits_agree = np.array_equal(backend.read("ids")[0], case["next_ids"])
    distances = {name: distance(result, case[name][None]) for name, result in results.items()}
    allowed = {
        name: allowed_error(backend.precision, float(case.get(f"{name}_gain", 0)))
        for name in results
    }
    return Findings(distances, allowed, codes, commits_agree)
