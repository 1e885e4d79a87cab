"""Taylor mode, as one `jvp` whose tangent is a stack of Taylor coefficients.

Coefficient n of f(x) is f'(x) times coefficient n of x, plus terms in the lower ones. For a linear op those
terms vanish, and so they do between the kinks of a piecewise linear one. torch's forward mode, mapped over the
stack, is then all that it takes: views, writes and indexing need nothing more, and a matmul is one kernel. A
function mode steps in for each other op, and gives its result the whole stack.

The recurrences are those of Griewank and Walther, Evaluating Derivatives, chapter 13.
"""
