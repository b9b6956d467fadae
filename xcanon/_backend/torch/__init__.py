"""PyTorch: the portable code, with the core's derivative rules attached to autograd."""
