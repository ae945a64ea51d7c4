"""A jaxpr with unknown sizes, evaluated at fixed ones."""
