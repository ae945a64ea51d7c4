"""A server's side of a federation: its sites, their tasks, and the studies that are open."""
