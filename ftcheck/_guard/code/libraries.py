"""The allowlist: what is known about the code that a capture does not follow line by line."""

import enum
import functools
import os
import re
import sys
import types
from typing import Any

from ftcheck._torch import backends


class Known(enum.Enum):
    """What a function or a class of a library depends on."""

    PURE = enum.auto()  # its arguments, and what cannot change while the process runs
    GETTER = enum.auto()  # state that is cheap to read, so each call asks again
    EFFECT = enum.auto()  # nothing that it returns is of use, so it runs at captures only
    UNKNOWN = enum.auto()  # a function that uses it is not captured


# The first pattern that matches the start of "module.name." decides. A module's leading underscore is dropped.
_TABLE = [
    (Known.UNKNOWN, backends.READS_THE_OUTSIDE),
    (Known.PURE, backends.CONSTANTS),
    (Known.GETTER, backends.GETTERS),
    (Known.UNKNOWN, backends.HAS_STATE),
    (Known.UNKNOWN, r"builtins\.(open|input|breakpoint|globals|help|memoryview|__import__)"),
    (Known.UNKNOWN, r"codecs\.open|scipy\.io|importlib\.resources|hashlib\.HASH\w*"),
    (Known.UNKNOWN, r"numpy(\.\w+)*\.(load|loadtxt|genfromtxt|fromfile|fromregex|save\w*|\w*memmap)"),
    (Known.UNKNOWN, r"numpy\.(ctypeslib|datetime64|random(\.\w+)*\.get_state)"),
    (Known.UNKNOWN, r"random\.(SystemRandom|getrandbits|random|getstate)"),
    (Known.GETTER, r"threading\.(is_set|current_thread|main_thread)|thread\.get_ident"),
    (Known.GETTER, r"logging\.(getLogger|isEnabledFor|getEffectiveLevel)|importlib\.import_module"),
    (Known.GETTER, r"sys\.getrecursionlimit"),
    (Known.GETTER, r"(os|posix|nt)\.(getpid|getcwd|cpu_count)|numpy(\.\w+)*\.(geterr|get_printoptions)"),
    (Known.EFFECT, r"logging|(py_)?warnings|traceback|importlib|frozen_importlib\w*"),
    (Known.EFFECT, r"time\.sleep|gc\.collect|sys\.setprofile|(os|posix|nt)\.write"),
    (Known.PURE, "ftcheck|torch|optree|numpy|scipy|pybind11_builtins|typing_extensions|namedtuple_\\w+"),
    (Known.PURE, "builtins|math|cmath|numbers|fractions|decimal.Decimal|statistics|random|operator|itertools"),
    (Known.PURE, "collections|functools|heapq|bisect|copy|copyreg|dataclasses|enum|types|weakref|weakrefset"),
    (Known.PURE, "abc|typing|annotationlib|inspect|ast|keyword|contextlib|contextvars|platform|fnmatch"),
    (Known.PURE, r"datetime\.time\w*|uuid\.(__\w+__|hex)|threading\.RLock"),
    (Known.PURE, r"pathlib(\.\w+)*\.(__\w+__|name|stem|suffix\w*|par(ts|ents?)|joinpath|with_\w+|as_posix)"),
    (Known.PURE, r"re|sre\w*|string|textwrap|unicodedata|pprint|reprlib|json|struct|codecs|encodings"),
    (Known.PURE, r"colorsys|hashlib|zlib|binascii|base64|thread\.(_?local|lock|RLock|allocate_lock)"),
    (Known.PURE, r"sys\.(_getframe|exc_info|intern|getsizeof)|(os|posix|nt)\.(getenv|fspath)"),
    (Known.PURE, r"(posix|nt)path\.(join|split|splitext|basename|dirname|normpath)"),
]

_UNFOLLOWED = {"ftcheck", "optree", "numpy", "sympy", "mpmath", "networkx", "typing_extensions", "torch"}
_FOLLOWED = (
    *("argparse", "collections", "dataclasses", "functools", "weakref"),
    *("torch.nn", "torch.ao", "torch.optim", "torch.distributions", "torch.amp.grad_scaler"),
)
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9
_CYTHON_FUNCTIONS = ("cython_function_or_method", "fused_cython_function")
_BINDING_GENERATORS = ("pybind11_builtins", "nanobind")


@functools.cache
def known(module: str, name: str) -> Known:
    dotted = f"{module.removeprefix('_')}.{name}."
    return next((kind for kind, pattern in _TABLE if re.match(rf"(?:{pattern})\.", dotted)), Known.UNKNOWN)


@functools.cache
def is_followed(module: str) -> bool:
    """Whether what this module's code reads can depend on the user's objects."""
    package = module.partition(".")[0]
    is_generated = module.startswith("namedtuple_")  # its `__new__`
    return module.startswith(_FOLLOWED) or not (is_generated or package in _UNFOLLOWED or is_standard(package))


@functools.cache
def is_standard(module: str) -> bool:
    """A user's module may have such a name too."""
    package = module.partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None)
    return package in sys.stdlib_module_names and (not file or file.startswith(os.path.dirname(os.__file__)))


@functools.cache
def is_users(module: str) -> bool:
    """Any other package counts as the user's, such as transformers."""
    return is_followed(module) and not (is_standard(module) or module.startswith("torch."))


def home_of(cls: type) -> str:
    """The name of its module. Cython's own classes give a descriptor for that."""
    return cls.__module__ if type(cls.__module__) is str else "builtins"


def is_compiled(cls: type) -> bool:
    """Whether an extension defines it, so that its instances may have state that is no attribute."""
    return (
        cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE
        or type(vars(cls).get("__new__")) is types.BuiltinFunctionType
        or type(cls).__module__ in _BINDING_GENERATORS
    )


def compiled_name(value: Any) -> tuple[str, str] | None:
    """The module and name of a function or class that has no Python for a trace to see."""
    cls = type(value)
    if issubclass(cls, type):
        return (home_of(value), value.__name__) if is_compiled(value) else None
    if cls is types.BuiltinFunctionType and issubclass(type(value.__self__), type):
        owner = next(base for base in value.__self__.__mro__ if is_compiled(base))
        return home_of(owner), f"{owner.__name__}.{value.__name__}"
    if cls is types.BuiltinFunctionType or cls.__name__ in _CYTHON_FUNCTIONS:
        return (value.__module__, value.__name__) if value.__module__ else None
    return None


def has_hidden_state(cls: type) -> bool:
    """For a class that is no container. By Python's convention, what hashes by value is immutable."""
    for base in filter(is_compiled, cls.__mro__[:-1]):
        is_known = known(home_of(base), base.__name__) is not Known.UNKNOWN
        hash_: object = base.__hash__
        package = home_of(base).partition(".")[0]
        breaks_the_convention = package in ("torch", "_ctypes") or base in (memoryview, types.SimpleNamespace)
        if not (is_known if breaks_the_convention or hash_ is object.__hash__ else hash_ is not None):
            return True
    return False


def reads_hidden_state(cls: type, method: str) -> bool:
    """The few such methods of the classes that are otherwise safe to reach: locks, logs and dates."""
    is_one = method in ("locked", "tell", "now", "today", "utcnow")
    return is_one and is_standard(home_of(cls)) and is_compiled(cls)


def is_torchs(module: str) -> bool:
    return module.partition(".")[0] == "torch"
