"""Export and verify masked-diffusion decoders, holding one layer in memory at a time."""
