"""Records and messages in the form in which they travel, for both of Flower's APIs."""
