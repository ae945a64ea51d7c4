"""What a framework supplies as a `Backend`, and how a chunk of clients runs through it."""
