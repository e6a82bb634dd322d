from tests.api.rig import any_rig, rig, threads_for_workers

__all__ = ["any_rig", "rig", "threads_for_workers"]
