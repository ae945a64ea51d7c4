"""Federated averaging on Fashion-MNIST (Zalando Research, MIT licence), as a Flower app."""
