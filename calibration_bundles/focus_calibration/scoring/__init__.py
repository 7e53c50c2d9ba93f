"""The hallucination benchmarks, one a file, and the figures and verdicts drawn from them."""
