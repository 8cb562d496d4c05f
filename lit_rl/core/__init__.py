"""The base modules, the update and the trained policy."""
