"""The training loop and its storage, in plain PyTorch. Nothing here imports Ray."""
