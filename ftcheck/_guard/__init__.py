"""The Python state that a function reads and writes: finding it, guarding it, and putting it back.

The guard covers what the capture ran. A trace function sees each new line before it runs, and a walk
from the function follows the attributes and globals that the line names. Tensors that it finds are swapped
for fakes, and become hidden inputs. Comparing the state before and after shows what the function wrote
(`writes.py`). Later calls compare objects by identity, and failing that by structure, which is how blocks
share.

The guard is an allowlist (`allowlist.py`). Code that it does not follow must be in a table, as pure, as a
getter or as an effect, and anything else ends the capture. Python code of that kind is seen as it starts.
Compiled code is seen when the walk reaches it by a name, since a trace function hears of no call that C
makes. A container that is too large to compare is replaced by an object that turns each lookup into a getter
(`large.py`), and a line that could pass that object on is refused.

Bytecode is first sorted into a few kinds of instruction (`code/instructions.py`), so only that file and
`frames.py` depend on Python's version. An unknown opcode counts as one of every kind, which guards more.
"""
