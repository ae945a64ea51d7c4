"""Running a client stage of PyTorch leaves for many clients at once, each in a lane."""
