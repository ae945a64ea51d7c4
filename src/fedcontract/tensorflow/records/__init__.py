"""A leaf applied to many records in one call, each as if it were alone."""
