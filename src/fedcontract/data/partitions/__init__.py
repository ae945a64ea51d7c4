"""Splitting one data set among simulated clients."""
