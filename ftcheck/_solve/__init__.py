"""Solvers, whose derivatives follow from the equation that they solve."""
