"""Older spellings that tutorials still teach, as adapters to today's names."""
