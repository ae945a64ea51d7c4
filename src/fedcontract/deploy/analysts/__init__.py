"""Both ends of `analysts.proto`, by which an analyst calls contracts from another machine."""
