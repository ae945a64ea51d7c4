"""A plan's exchanges described for people. The audit and the diagram both show this description."""
