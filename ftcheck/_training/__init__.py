"""Helpers for ordinary training loops."""
