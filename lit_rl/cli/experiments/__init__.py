"""Commands over many runs: training seeds side by side, tuning, comparing and plotting."""
