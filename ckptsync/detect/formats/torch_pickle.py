"""What the pickle inside either of torch.save's formats says: the storages that must follow it, and the step."""

from dataclasses import dataclass
from typing import Final

from ckptsync.detect.formats.errors import PastLimit
from ckptsync.detect.formats.opcodes import Opcodes
from ckptsync.detect.formats.pickle_facts import Entries, PersistentId, facts

MAX_STORAGES: Final = 500_000

STEP_KEYS: Final = (
    "global_step",
    "global_steps",
    "step",
    "iteration",
    "iter_num",
    "iter",
    "num_updates",
    "train_step",
    "current_step",
)
"""Most telling first. `steps` and `iterations` are left out: they are as often the length planned for the run."""


@dataclass(frozen=True, slots=True)
class Storage:
    type_name: str
    elements: int


@dataclass(frozen=True)
class Contents:
    storages: dict[str, Storage]
    step: int | None


def read(opcodes: Opcodes) -> Contents:
    storages: dict[str, Storage] = {}
    steps: dict[str, int] = {}
    for fact in facts(opcodes):
        match fact:
            case PersistentId(("storage", type_name, str(key), _, int(elements), *_)):
                storages.setdefault(key, Storage(type_name if isinstance(type_name, str) else "", elements))
                if len(storages) > MAX_STORAGES:
                    raise PastLimit(f"more than {MAX_STORAGES} storages")
            case Entries(values, top_level=True):
                steps |= {key: n for key, n in values.items() if key in STEP_KEYS and type(n) is int and n >= 0}
    return Contents(storages, next((steps[key] for key in STEP_KEYS if key in steps), None))
