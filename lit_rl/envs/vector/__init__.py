"""Copies of an environment as a vector, in this process or in subprocesses."""
