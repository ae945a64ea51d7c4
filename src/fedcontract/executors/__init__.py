"""Running computations: the `Executor` interface, and the executors that come with the library."""
