"""The logger of every module. Inside another program it leaves that program's structlog, and its stdout, alone."""

import logging
from contextvars import ContextVar
from typing import Any, Final

import structlog
from structlog.typing import EventDict, WrappedLogger

from ckptsync.base.paths import shown

is_guest: Final = ContextVar("is_guest", default=False)
"""Set by the Python API for the work that it does."""


def _line(logger: WrappedLogger, method: str, event: EventDict) -> str:
    message = shown(event.pop("event"))
    return " ".join([message, *(f"{name}={value!r}" for name, value in event.items() if value is not None)])


to_host: Final = structlog.BoundLogger(logging.getLogger("ckptsync"), [_line], {})
_OWN: Final = structlog.get_logger()


class _Logger:
    def __getattr__(self, level: str) -> Any:
        return getattr(to_host if is_guest.get() else _OWN, level)


log: Final = _Logger()
