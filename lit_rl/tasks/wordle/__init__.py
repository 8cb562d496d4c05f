"""Wordle: its word lists, its rules, and the environments."""
