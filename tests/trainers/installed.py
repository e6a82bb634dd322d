"""Whether a real trainer can be run here."""

import importlib.util

from tests.support.servers import REPO, missing


def require(*modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            missing(f"{module} (tests/requirements-trainers.txt)")


def require_own_venv() -> str:
    """Its interpreter."""
    venv = REPO / ".tools/more-trainers"
    if not (venv / ".installed").exists():
        missing("the venv of Composer and DeepSpeed (scripts/install-more-trainers)")
    return str(venv / "bin/python")
