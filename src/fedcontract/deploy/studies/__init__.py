"""Trainings that analysts submit to a standing server, which runs them and keeps their models."""
