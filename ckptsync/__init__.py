"""Syncs a training run's directory to object storage, one whole checkpoint at a time.

`Destination` reads what is stored, `RunDir` saves explicitly, and `Sidecar` also runs the watcher.
"""

# Every command and every worker imports this module, so each name is loaded only when it is first used.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from ckptsync.api.checkpoint import Checkpoint
    from ckptsync.api.destination import Destination, Status, runs
    from ckptsync.api.run_dir import RunDir, Save
    from ckptsync.api.sidecar import Sidecar
    from ckptsync.errors import CkptsyncError, Damaged, NoCheckpoint, NotOurs, NotSafe, UsageError
    from ckptsync.format.pointer import Timing
    from ckptsync.manage.copy_run import Copied
    from ckptsync.manage.removal import Deletion
    from ckptsync.manage.survey import RunSummary
    from ckptsync.manage.usage import Usage
    from ckptsync.restore.inspection import Inspection, TensorChange, TensorInfo

__all__ = [
    "Checkpoint",
    "CkptsyncError",
    "Copied",
    "Damaged",
    "Deletion",
    "Destination",
    "Inspection",
    "NoCheckpoint",
    "NotOurs",
    "NotSafe",
    "RunDir",
    "RunSummary",
    "Save",
    "Sidecar",
    "Status",
    "TensorChange",
    "TensorInfo",
    "Timing",
    "Usage",
    "UsageError",
    "runs",
]

_MODULES = {
    "Checkpoint": "api.checkpoint",
    "Copied": "manage.copy_run",
    "Deletion": "manage.removal",
    "Destination": "api.destination",
    "Inspection": "restore.inspection",
    "RunDir": "api.run_dir",
    "RunSummary": "manage.survey",
    "Save": "api.run_dir",
    "Sidecar": "api.sidecar",
    "Status": "api.destination",
    "TensorChange": "restore.inspection",
    "TensorInfo": "restore.inspection",
    "Timing": "format.pointer",
    "Usage": "manage.usage",
    "runs": "api.destination",
}

if not TYPE_CHECKING:  # A type checker that saw it would accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from importlib import import_module

        return getattr(import_module(f"{__name__}.{_MODULES.get(name, 'errors')}"), name)


def __dir__() -> list[str]:
    return __all__
