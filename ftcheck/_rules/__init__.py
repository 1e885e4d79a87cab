"""Layers whose higher derivatives torch gets wrong or refuses, and how the transforms get them right.

Layers are routed by a torch function mode (`routing.py`, after `table.py`). Where plain autograd may add any
number of orders, the fused result gets a backward that switches to elementary ops only if it is
differentiated in turn. An op that only forward mode gets wrong needs no second form: it runs as a program
whose tangent is two pullbacks (`_program/function.py`).

A product with a frozen weight runs in forward mode as a linear program, which saves nothing (`frozen.py`).

An op keeps its fused kernel wherever that is right. A recurrent layer, or attention with dropout, cannot be
repeated later, so it takes elementary ops even at first order if plain autograd follows it too.

tests/rules/test_every_op.py takes each differentiable op of torch's OpInfo database along a random line, in
float64, and compares 15 nests of first and second order and four of third order with finite differences. It
does so at torch's samples, and at zeros, ties, identity matrices, singular matrices and wide ranges. It also
compares nested vmaps with a loop.
"""
