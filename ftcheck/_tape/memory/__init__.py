"""How tensors lie in memory, and how the ones that a region keeps survive later writes."""
