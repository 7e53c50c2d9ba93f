"""The CUDA driver and the selection kernel, shared by the GPU backends."""
