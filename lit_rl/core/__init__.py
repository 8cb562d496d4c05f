"""The base modules, the update, evaluation and saving."""
