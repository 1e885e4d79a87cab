"""Layers whose higher derivatives torch gets wrong or refuses, and how the transforms get them right."""
