"""Making a traced graph fit to be stored, and reading what a stored graph does."""
