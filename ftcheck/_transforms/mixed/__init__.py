"""Mixed mode: a gradient whose own derivative is taken by forward over reverse."""
