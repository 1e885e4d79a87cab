"""Fused ops in elementary ones, with torch's signatures. NotImplemented means that a form has no such case."""
