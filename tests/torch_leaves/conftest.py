collect_ignore = ["study.py"]
