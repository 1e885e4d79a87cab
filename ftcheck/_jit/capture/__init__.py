"""Tracing a function on fake tensors, and refusing whatever a graph would freeze."""
