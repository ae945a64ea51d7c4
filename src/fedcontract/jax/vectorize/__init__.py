"""Running a client stage as one JAX function over many clients."""
