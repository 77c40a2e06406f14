"""The generator contract, the registry, both generators in plain PyTorch, and model I/O."""
