"""From Python functions to typed IR: the decorators, `Value` and the intrinsics."""
