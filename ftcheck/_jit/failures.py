"""The two ways in which a capture fails."""

from ftcheck.errors import RematError


class Uncapturable(RematError):
    """No graph can do what the function does. Under a transform it runs as it is. Elsewhere this is raised."""

    def __init__(self, cause: str, advice: str) -> None:
        super().__init__(f"jit: {cause}. {advice}")
        self.cause, self.advice = cause, advice

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.cause, self.advice)


class RunAsIs(BaseException):
    """The function must run as it is, anywhere. It is no `Exception`, so that the function cannot catch it."""

    def __init__(self, cause: str, advice: str, *, may_pass: bool = False, quiet: bool = False) -> None:
        self.cause, self.advice = cause, advice
        self.may_pass = may_pass  # the next call deserves another try
        self.quiet = quiet  # and no warning is due before that one fails too
