"""Running the folder of a Flower app as it is: its `pyproject.toml`, its imports and its flags."""
