"""One update: backward, clip and step, eagerly or as a graph."""
