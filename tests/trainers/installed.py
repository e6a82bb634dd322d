"""Whether a real trainer can be run here."""

import importlib.util

from tests.support.servers import missing


def require(*modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            missing(f"{module} (tests/requirements-trainers.txt)")
