"""Collectives and `shard_map`, whose derivatives of any order are those of one process.

A collective is a linear program whose transpose is another collective (`_program/collective.py`), and all of
them run as one pure op (`_program/send.py`). `shard_map` adds two more: a replicated tensor *enters* as the
identity, and *leaves* as a sum, and each is the other's adjoint. A function mode lets closed-over tensors
enter too (`boundary.py`).

A region or a budget may repeat that op, which is right only if all ranks do. So they meet before each one
(`_util/ranks.py`), plan a budget together (`_graph/ranks.py`), and agree on a loop's checkpoints. Inductor
gets only the parts between collectives, so each rank can check its compiled code alone.
"""
