"""Structure checks: whether a file's own bytes show that it was written to its end.

They use the standard library alone, unpickle nothing and read no tensor. Each module states its limits as `MAX_*`;
a file past one is `opaque`, and the readers raise `PastLimit`, a kind of `Malformed`.
"""

from ckptsync.detect.formats import dcp, json_file, json_marker, torch_zip
from ckptsync.detect.formats.choose import check
from ckptsync.detect.formats.errors import CutShort, Malformed, PastLimit
from ckptsync.detect.formats.torch_purpose import purpose
from ckptsync.detect.formats.verdict import Verdict

__all__ = [
    "CutShort",
    "Malformed",
    "PastLimit",
    "Verdict",
    "check",
    "dcp",
    "json_file",
    "json_marker",
    "purpose",
    "torch_zip",
]
