"""Tracing functions of tensors and running the graphs. It knows nothing of RL or Lightning."""
