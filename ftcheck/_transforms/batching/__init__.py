"""`vmap`, with its chunks and its groups of examples."""
