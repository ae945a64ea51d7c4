"""Local computations written in PyTorch."""
