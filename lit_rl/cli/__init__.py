"""The `lit-rl` command."""
