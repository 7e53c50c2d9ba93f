"""Run an ONNX graph as a PyTorch module. Only the `torch` backend imports this package."""
