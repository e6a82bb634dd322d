"""Where the tensors lie in each format. Only headers are read: nothing is unpickled, and no framework is imported."""

from ckptsync.health.formats.choose import contents_of, describes_others, is_index, may_hold_numbers

__all__ = ["contents_of", "describes_others", "is_index", "may_hold_numbers"]
