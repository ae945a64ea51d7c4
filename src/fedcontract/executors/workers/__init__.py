"""Worker processes, which run the stages that have Python leaves."""
