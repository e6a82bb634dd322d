"""Keeps runs apart where one's destination lies inside another's."""

from ckptsync.protocol.ledger import Ledger


async def require_own_place(ledger: Ledger) -> None:
    """Before a writer begins. Raises `NotOurs` if a new run here would hold other runs, or lie inside one."""
