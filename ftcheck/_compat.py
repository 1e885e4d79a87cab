"""The old paths by which stored pickles name ftcheck's classes and functions. Entries are never removed."""

import sys
from types import ModuleType
from typing import Any

from ftcheck._control.scan import scan
from ftcheck._explain.report import Recomputed, Report, Row
from ftcheck._nn.modules import RematHandle, as_configured
from ftcheck._nn.sequential import InSegments
from ftcheck._solve.root import custom_root, with_root
from ftcheck._solve.solver import LinearSolver
from ftcheck._transforms.remat import InRegion
from ftcheck._util.modules import blank, with_caller
from ftcheck.policies import Budget, MinCut

_OLD_PATHS: dict[str, dict[str, Any]] = {
    "_planning.policies": {"MinCut": MinCut, "Budget": Budget},
    "_report.report": {"Report": Report, "Row": Row, "Recomputed": Recomputed},
    "_scan.scan": {"scan": scan},
    "_training.modules": {
        "_blank": lambda cls: blank(cls, (as_configured, "forward", True)),
        "RematHandle": RematHandle,
    },
    "_transforms.custom.linear": {"LinearSolver": LinearSolver},
    "_transforms.custom.root": {"custom_root": custom_root, "with_root": with_root},
    "_transforms.remat": {"_InRegion": InRegion},
    "_transforms.scan": {"scan": scan},
    "_transforms.sequential": {"_InSegments": InSegments},
    "_transforms.twins": {"twin_of": with_caller},
}

for _path, _names in _OLD_PATHS.items():
    for _name in (f"ftcheck.{_path.partition('.')[0]}", f"ftcheck.{_path}"):
        _module = sys.modules.setdefault(_name, ModuleType(_name))
    vars(_module).update(_names)
