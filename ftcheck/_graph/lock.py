"""The lock on captures and compilations."""

import os
import sys
import threading

LOCK = threading.RLock()  # neither torch's tracer nor its compiler is thread-safe, and a capture swaps state
if sys.platform != "win32":  # a child that was forked during a capture would keep its fakes, and the lock
    os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)
