"""One file for each algorithm: its networks, how it acts, and its losses."""
