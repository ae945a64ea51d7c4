"""Saving a run of either API after each round, and carrying on from there."""
