"""A site that stays up: its settings, its officer's approvals, and the process that serves."""
