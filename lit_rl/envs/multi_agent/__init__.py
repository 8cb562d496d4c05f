"""PettingZoo's environments, as those of a single agent."""
