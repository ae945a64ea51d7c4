"""Rewriting a stored graph for one size of batch, so that it needs fewer and larger ops."""
