"""Where a sweep keeps its checkpoints: beside the model, in the host's memory, or in files."""
