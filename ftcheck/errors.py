"""The one exception that ftcheck adds."""


class RematError(RuntimeError):
    """Recomputation could not give the exact result. The message says why, where and what to do."""
