"""Syncs a training run's directory to object storage, one whole checkpoint at a time.

`Destination` reads what is stored, `RunDir` saves explicitly, and `Sidecar` also runs the watcher.
"""

# Every command and every worker imports this module, so each name is loaded only when it is first used.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from ckptsync.api.checkpoint import Checkpoint
    from ckptsync.api.destination import Destination, Status
    from ckptsync.api.run_dir import RunDir, Save
    from ckptsync.api.sidecar import Sidecar
    from ckptsync.errors import CkptsyncError, Damaged, NoCheckpoint, NotOurs, NotSafe, UsageError
    from ckptsync.format.pointer import Timing
    from ckptsync.restore.inspection import Inspection, TensorChange, TensorInfo

__all__ = [
    "Checkpoint",
    "CkptsyncError",
    "Damaged",
    "Destination",
    "Inspection",
    "NoCheckpoint",
    "NotOurs",
    "NotSafe",
    "RunDir",
    "Save",
    "Sidecar",
    "Status",
    "TensorChange",
    "TensorInfo",
    "Timing",
    "UsageError",
]

_MODULES = {
    "Checkpoint": "api.checkpoint",
    "Destination": "api.destination",
    "Inspection": "restore.inspection",
    "RunDir": "api.run_dir",
    "Save": "api.run_dir",
    "Sidecar": "api.sidecar",
    "Status": "api.destination",
    "TensorChange": "restore.inspection",
    "TensorInfo": "restore.inspection",
    "Timing": "format.pointer",
}

if not TYPE_CHECKING:  # A type checker that saw it would accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from importlib import import_module

        return getattr(import_module(f"{__name__}.{_MODULES.get(name, 'errors')}"), name)


def __dir__() -> list[str]:
    return __all__
