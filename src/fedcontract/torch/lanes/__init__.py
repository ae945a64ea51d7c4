"""A stored graph for many clients or many records at once, each in a lane."""
