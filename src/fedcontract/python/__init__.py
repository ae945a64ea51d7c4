"""Local computations in any Python: NumPy, PyTorch, scikit-learn."""
