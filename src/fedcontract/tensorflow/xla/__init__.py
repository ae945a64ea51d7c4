"""Compiling a client stage with XLA."""
