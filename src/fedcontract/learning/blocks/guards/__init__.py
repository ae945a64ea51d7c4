"""What wraps a round, so that bad clients, secure sums and privacy need no code in an algorithm."""
