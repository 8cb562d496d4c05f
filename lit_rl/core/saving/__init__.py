"""lit_rl's part of a checkpoint."""
