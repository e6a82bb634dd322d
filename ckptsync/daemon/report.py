"""Says how a command ended, in the log and in the verdict file."""

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Final

from ckptsync.base.log import log
from ckptsync.settings import OutputSettings

if TYPE_CHECKING:
    from ckptsync.format.verdict import Verdict

_LARGEST_TERMINATION_MESSAGE: Final = 4096


def report_failure(settings: OutputSettings, message: str) -> None:
    log.error(message)
    _write_verdict(settings, [message])


def report(settings: OutputSettings, verdict: "Verdict") -> None:
    """Say what is safe and what is not, as the last lines."""
    for line in verdict.lines:
        (log.error if line in verdict.unsafe_lines else log.info)(line)
    _write_verdict(settings, sorted(verdict.lines, key=lambda line: line not in verdict.unsafe_lines))


def _write_verdict(settings: OutputSettings, lines: Sequence[str]) -> None:
    if settings.verdict_file:
        text = "".join(f"{line}\n" for line in lines).encode(errors="backslashreplace")
        with suppress(OSError):  # The log has said the same, and the exit code must stay true.
            settings.verdict_file.write_bytes(text[:_LARGEST_TERMINATION_MESSAGE])
