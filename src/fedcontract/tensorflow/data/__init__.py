"""`tf.data` datasets as the sequences of a computation."""
