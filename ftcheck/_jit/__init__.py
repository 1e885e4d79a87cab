"""`jit`: capture a transformed step once, as a flat graph, and run that from then on."""
