"""Derivatives that the user supplies: by a rule, by an optimality condition, or by plain autograd."""
