"""A loop as one program that calls its captured step."""
