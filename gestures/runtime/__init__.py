"""Faster ways to run a PyTorch module: ONNX Runtime and CUDA graphs."""
