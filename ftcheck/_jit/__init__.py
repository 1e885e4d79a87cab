"""`jit`: a function as a program whose every derivative is captured once, as a graph."""
