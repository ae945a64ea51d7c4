"""Reading a table, as people save it, into columns and clients."""
