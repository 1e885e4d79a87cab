"""Helpers for modules and ordinary training loops."""
