"""Control flow: `scan`, `while_loop` and `cond`."""
