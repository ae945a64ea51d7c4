"""Tests on one Ray cluster of two nodes, which ends with this package."""
