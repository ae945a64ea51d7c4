"""A client's side of a federation: doing the tasks that it allows, and keeping its records."""
