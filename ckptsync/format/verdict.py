"""What is safe and what is not: as data, and as the lines that people read."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Final, Literal, Self

from ckptsync.base.paths import shown
from ckptsync.format.documents import Model

_MOST_NAMED: Final = 10
_MOST_FINDINGS: Final = 1000
_PREFIXES: Final = {"safe": "safe: ", "unfinished": "unfinished: ", "unsafe": "NOT safe: ", "remark": ""}


class Finding(Model):
    state: Literal["safe", "unfinished", "unsafe", "remark"]
    cause: str
    path: str | None = None
    what: Literal["checkpoint", "file", None] = None

    def __str__(self) -> str:
        cause = shown(self.cause) if self.path else self.cause
        if self.path is None:
            return _PREFIXES[self.state] + cause
        name = f"{self.what} {shown(self.path)}" if self.what else shown(self.path)
        return f"{_PREFIXES[self.state]}{name}{':' if self.state == 'unsafe' else ''} {cause}"


def unsafe(cause: str, path: str | None = None, what: Literal["checkpoint", "file", None] = None) -> Finding:
    return Finding(state="unsafe", cause=cause, path=path, what=what)


class Verdict(Model):
    safe: bool
    lines: tuple[str, ...]
    """The findings in words, abridged. Format 1 has only these."""
    findings: tuple[Finding, ...] = ()

    @classmethod
    def of(cls, findings: Iterable[Finding]) -> Self:
        found = list(findings)
        bad = [each for each in found if each.state == "unsafe"]
        rest = [each for each in found if each.state != "unsafe"]
        kept = (*rest[:_MOST_FINDINGS], *bad[:_MOST_FINDINGS])
        return cls(safe=not bad, lines=(*_abridged(rest), *_abridged(bad)), findings=kept)

    @classmethod
    def not_safe(cls, *causes: str) -> Self:
        return cls.of(map(unsafe, causes))

    @classmethod
    def failed(cls, line: str) -> Self:
        return cls(safe=False, lines=(line,))

    @cached_property
    def unsafe_lines(self) -> Sequence[str]:
        """They come last."""
        others = len(_abridged([each for each in self.findings if each.state != "unsafe"]))
        return () if self.safe else self.lines[others:]


def _abridged(findings: Sequence[Finding]) -> list[str]:
    rest = len(findings) - _MOST_NAMED
    if rest <= 1:
        return list(map(str, findings))
    return [*map(str, findings[:_MOST_NAMED]), f"{_PREFIXES[findings[-1].state]}{rest} more"]
