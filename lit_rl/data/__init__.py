"""From environments to batches: the collector, the replay buffer and the datasets."""
