"""Runs a PyTorch function in ONNX Runtime, as a cached graph that is validated against PyTorch."""

import os

# ONNX Runtime sends telemetry unless this variable is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
