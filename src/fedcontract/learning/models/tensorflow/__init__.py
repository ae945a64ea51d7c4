"""Models that are written by hand in TensorFlow, and what they share with Keras models."""
