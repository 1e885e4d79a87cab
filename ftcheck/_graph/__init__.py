"""Captured graphs: passes over them, and the back ends that run them."""
