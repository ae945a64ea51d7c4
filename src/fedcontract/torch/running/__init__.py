"""Running a checked graph."""
