"""Log lines on stderr, as text or as JSON."""

import logging
import sys
from contextlib import suppress
from typing import Final

import structlog
from structlog.typing import EventDict, Processor, WrappedLogger

from ckptsync.base.paths import shown

_LOUD: Final = ("warning", "error")


class _Stderr:
    def write(self, line: str) -> None:
        # A terminal that was closed, or a full disk under a log file, must not stop the drain.
        with suppress(OSError, ValueError):
            sys.stderr.write(f"{line}\n")
            sys.stderr.flush()

    debug = info = warning = error = write


class _Forward(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        structlog.get_logger().warning("file events may be missed; scans still find all", cause=record.getMessage())


def _text(logger: WrappedLogger, method: str, event: EventDict) -> str:
    at, level, message = event.pop("time"), event.pop("level"), shown(event.pop("event"))
    fields = (f"{name}={_value(value)}" for name, value in event.items() if value is not None)
    return " ".join([at, f"{level}: {message}" if level in _LOUD else message, *fields])


def _value(value: object) -> str:
    text = str(value)
    return text if text.isprintable() and " " not in text else repr(text)


def configure(log_format: str) -> None:
    is_json = log_format == "json"
    processors: list[Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper("iso" if is_json else "%Y-%m-%d %H:%M:%S", utc=is_json, key="time"),
        structlog.processors.JSONRenderer() if is_json else _text,
    ]
    structlog.configure(processors, logger_factory=lambda *_: _Stderr())
    # The SDKs' own records can hold signed URLs and tokens. Their failures reach us as exceptions.
    logging.getLogger().handlers = [logging.NullHandler()]
    logging.captureWarnings(True)  # Or a library's warning prints two lines of source into a JSON log.
    logging.getLogger("watchdog").handlers = [_Forward(logging.WARNING)]
    logging.getLogger("asyncio").handlers = [logging.StreamHandler()]
