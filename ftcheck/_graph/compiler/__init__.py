"""Compile a graph with Inductor, and trust the result only once it has agreed with torch's own kernels."""
