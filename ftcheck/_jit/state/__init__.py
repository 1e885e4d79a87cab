"""The Python state that a captured function reads: finding it, guarding it, and putting it back."""
