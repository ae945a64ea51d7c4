collect_ignore = ["without_tensorflow.py"]
