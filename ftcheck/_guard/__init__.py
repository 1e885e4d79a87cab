"""The Python state that a function reads and writes: finding it, guarding it, and putting it back."""
