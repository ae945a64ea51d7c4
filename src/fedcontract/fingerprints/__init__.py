"""Digests and plain values that tell whether a function or a setting has changed."""
