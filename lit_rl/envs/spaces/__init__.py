"""Observation and action spaces as flat arrays."""
