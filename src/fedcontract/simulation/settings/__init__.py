"""The settings of a run of `train`, and the check that a checkpoint holds the same run."""
