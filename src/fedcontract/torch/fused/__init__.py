"""Running a client stage of PyTorch leaves with little Python for each step."""
