"""Errors, checks of settings, seeds, class paths, secrets and safe writes."""
