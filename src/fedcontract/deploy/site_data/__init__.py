"""A client's own data, read as the type and the schema of a contract ask for it."""
