"""Every private torch name that ftcheck relies on, behind small typed functions."""
