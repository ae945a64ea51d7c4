"""Running a client stage as one TensorFlow graph."""
