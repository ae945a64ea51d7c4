"""The stored form of a PyTorch leaf: its ops, its bytes and the checks of both."""
