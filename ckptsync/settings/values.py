"""The kinds of value that a setting takes, as people type them. pydantic is loaded only to check one."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from urllib.parse import urlsplit

from ckptsync.base.units import seconds, size

CANNED_ACLS = (
    "private",
    "bucket-owner-full-control",
    "bucket-owner-read",
    "authenticated-read",
    "aws-exec-read",
    "public-read",
    "public-read-write",
)


class Parsed:
    """pydantic's `BeforeValidator`, which `--help` can do without."""

    def __init__(self, parse: Callable[[Any], object]) -> None:
        self._parse = parse

    def __get_pydantic_core_schema__(self, source: object, handler: Any) -> Any:
        from pydantic_core import core_schema

        return core_schema.no_info_before_validator_function(self._parse, handler(source))


class Within:
    """pydantic's `Field(ge=, le=)`, likewise."""

    def __init__(self, least: float, most: float = float("inf")) -> None:
        self._least, self._most = least, most

    def __get_pydantic_core_schema__(self, source: object, handler: Any) -> Any:
        from pydantic_core import core_schema

        return core_schema.no_info_after_validator_function(self._check, handler(source))

    def _check(self, value: float) -> float:
        if not self._least <= value <= self._most:
            raise ValueError(
                f"it must be at least {self._least}" if value < self._least else f"it may be at most {self._most}"
            )
        return value


class Address(NamedTuple):
    host: str
    """Empty for every interface, IPv4 and IPv6."""
    port: int


def address(value: object) -> Address:
    if isinstance(value, Address):
        return value
    match = re.fullmatch(r"(?:\[?(.*?)\]?:)?([0-9]{1,5})", str(value).strip())
    if match is None or int(match[2]) > 65535:
        raise ValueError("it takes HOST:PORT, such as 127.0.0.1:9090, or :9090 for every interface")
    # A bare port must not open the machine to the network.
    return Address("127.0.0.1" if match[1] is None else match[1], int(match[2]))


class Best(NamedTuple):
    metric: str
    direction: Literal["min", "max"]
    how_many: int = 1


def best(value: object) -> Best:
    if isinstance(value, Best):
        return value
    match = re.fullmatch(r"(.+):(min|max)(?::([1-9][0-9]{0,5}))?", str(value).strip(), re.IGNORECASE)
    if match is None:
        raise ValueError("it takes METRIC:min or METRIC:max, such as eval_loss:min, or eval_loss:min:3 for three")
    return Best(match[1], "min" if match[2].lower() == "min" else "max", int(match[3] or 1))


def several(value: object) -> object:
    """A variable holds its values with commas or newlines between them."""
    if isinstance(value, str):
        return [part.strip() for part in re.split(r"[,\n]", value) if part.strip()]
    return value


def lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def one_of(*choices: str) -> Callable[[object], str]:
    """In any case, and gives the spelling that a store wants."""

    def chosen(value: object) -> str:
        for choice in choices:
            if choice.lower() == lower(value):
                return choice
        raise ValueError(f"it takes one of {', '.join(choices)}")

    return chosen


def not_a_switch(value: object) -> object:
    """`keep-last = true` would read as 1, and delete all the others."""
    if isinstance(value, bool):
        raise ValueError("it takes a number")
    return value


def endpoint(url: object) -> str:
    if not (isinstance(url, str) and re.fullmatch(r"https?://[^\s/@]+(/\S*)?", url.strip())):
        raise ValueError("it takes a URL such as https://host:9000, with no user name in it")
    return url.strip().rstrip("/")


def webhook(url: object) -> str:
    if not (isinstance(url, str) and url.isascii() and re.fullmatch(r"https?://[^\s/@]+(/[!-~]*)?", url.strip())):
        raise ValueError("it takes a URL such as https://host/path, with no user name in it")
    try:
        _ = urlsplit(url.strip()).port
    except ValueError:
        raise ValueError("its host or port is not valid") from None  # Python's own words would repeat the secret.
    return url.strip()


def word(text: object) -> str:
    """It goes into a header. A mounted secret often ends in a newline."""
    if not (isinstance(text, str) and re.fullmatch(r"[!-~]*", text.strip())):
        raise ValueError("it takes one word of plain ASCII")
    return text.strip()


def local_path(value: object) -> object:
    """Absolute, since a script may change its working directory."""
    return Path(os.path.expanduser(value)).absolute() if isinstance(value, str | os.PathLike) else value


_YEAR = 365 * 24 * 3600
Duration = Annotated[float, Within(0, _YEAR), Parsed(seconds)]
Interval = Annotated[float, Within(0.01, _YEAR), Parsed(seconds)]
Size = Annotated[int, Parsed(size)]
Word = Annotated[str, Parsed(word)]
Whole = Annotated[int, Within(0), Parsed(not_a_switch)]
Positive = Annotated[int, Within(1), Parsed(not_a_switch)]
Several = Annotated[tuple[str, ...], Parsed(several)]
LocalPath = Annotated[Path, Parsed(local_path)]
