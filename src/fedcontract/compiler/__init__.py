"""From typed IR to a plan: server steps and client stages in turn."""
