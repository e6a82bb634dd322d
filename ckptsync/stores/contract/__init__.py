"""What `Store` promises, as clauses that can be tried on any store: by the tests, and by `doctor --full`."""

from typing import Final

from ckptsync.stores.contract import copies, objects, uploads
from ckptsync.stores.contract.trial import Clause

CLAUSES: Final = tuple(
    each for module in (objects, uploads, copies) for each in vars(module).values() if isinstance(each, Clause)
)
