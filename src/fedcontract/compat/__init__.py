"""What every package needs to stand in for TensorFlow Federated's namesake."""
