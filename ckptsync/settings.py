"""The settings. A flag beats the environment, which beats the TOML file."""

import difflib
import json
import os
import re
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Final, Literal, NamedTuple, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from ckptsync.base.paths import shown
from ckptsync.base.units import Duration, Interval, Size
from ckptsync.detect.model import Rules
from ckptsync.errors import UsageError, cause_of
from ckptsync.stores.spec import Location, StoreSpec

_PREFIX: Final = "CKPTSYNC_"
_LARGEST_FILE: Final = 1 << 20


class Address(NamedTuple):
    host: str
    """Empty for every interface, IPv4 and IPv6."""
    port: int


def _address(value: object) -> Address:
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


def _several(value: object) -> object:
    """A variable holds its values with commas or newlines between them, or as a JSON list if one has a comma."""
    if isinstance(value, str):
        with suppress(ValueError):
            if value.startswith('["'):
                return json.loads(value)
        return [part.strip() for part in re.split(r"[,\n]", value) if part.strip()]
    return value


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _not_a_switch(value: object) -> object:
    """`keep-last = true` would read as 1, and delete all the others."""
    if isinstance(value, bool):
        raise ValueError("it takes a number")
    return value


def _endpoint(url: str) -> str:
    if not re.fullmatch(r"https?://[^\s/@]+(/\S*)?", url.strip()):
        raise ValueError("it takes a URL such as https://host:9000, with no user name in it")
    return url.strip().rstrip("/")


def _word(text: str) -> str:
    """It goes into a header. A mounted secret often ends in a newline."""
    if not re.fullmatch(r"[!-~]*", text.strip()):
        raise ValueError("it takes one word of plain ASCII")
    return text.strip()


Word = Annotated[str, AfterValidator(_word)]
Whole = Annotated[int, BeforeValidator(_not_a_switch)]
Several = Annotated[tuple[str, ...], BeforeValidator(_several)]
LocalPath = Annotated[Path, AfterValidator(lambda path: Path(os.path.expanduser(path)).absolute())]
"""Absolute, since a script may change its working directory."""

_T = TypeVar("_T")
_OWN: Final = object()
Own = Annotated[_T, _OWN]
"""An order to one command, which `run` does not hand on: a nested one would delete, resume or take our port by it."""


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    dest: str | None = None
    resume: Own[bool] = False
    take_over: Own[Annotated[Whole, Field(ge=1)] | None] = None
    drain_timeout: Duration = 60.0
    state_dir: LocalPath | None = None

    settle: Duration = 10.0
    poll: Interval = 5.0
    exclude: Several = ()
    checkpoint_glob: Several = ()
    marker: Several = ()
    loose_interval: Duration = 5.0
    pin_budget: Size | None = None

    nodes: Annotated[Whole, Field(ge=1, le=16384)] | None = None
    node_rank: Annotated[Whole, Field(ge=0)] | None = None
    writers: Annotated[Literal["all", "0"], BeforeValidator(lambda value: _lower(str(value)))] = "all"
    own_files: bool = False
    join_timeout: Interval = 600.0
    node_timeout: Interval = 60.0

    keep_last: Own[Annotated[Whole, Field(ge=1)] | None] = None
    keep_every: Own[Annotated[Whole, Field(ge=1)] | None] = None
    keep_best: Own[Annotated[tuple[Annotated[Best, BeforeValidator(best)], ...], BeforeValidator(_several)]] = ()
    wait_for: Own[Several] = ()

    requeue: Own[bool] = False
    restarts: Own[Annotated[Whole, Field(ge=0)]] = 0
    stall_timeout: Own[Interval | None] = None
    grace: Own[Duration] = 120.0

    workers: Annotated[Whole, Field(ge=1, le=64)] | None = None
    nice: Annotated[Whole, Field(ge=0, le=19)] = 10
    connections: Annotated[Whole, Field(ge=1, le=512)] = 16
    bwlimit: Size | None = None
    no_reuse: bool = False

    endpoint_url: Annotated[str, AfterValidator(_endpoint)] | None = None
    ca_bundle: LocalPath | None = None
    storage_class: Word | None = None
    kms_key: Word | None = None
    single_writer: bool = False
    request_timeout: Interval = 30.0
    retry_for: Duration = 30.0
    heartbeat: Annotated[Interval, Field(le=40)] = 3.0

    metrics: Own[Annotated[Address, BeforeValidator(_address)] | None] = None
    log_format: Annotated[Literal["text", "json"], BeforeValidator(_lower)] = "text"
    verdict_file: Own[LocalPath | None] = None
    fence_file: Own[LocalPath | None] = None

    @property
    def rules(self) -> Rules:
        return Rules(self.settle, self.marker, self.checkpoint_glob)

    @property
    def location(self) -> Location:
        if self.dest is None:
            raise UsageError("give a destination, such as s3://bucket/prefix, as DEST or in CKPTSYNC_DEST")
        return Location.parse(self.dest)

    def store_spec(self, location: Location) -> StoreSpec:
        return StoreSpec(
            location,
            endpoint_url=self.endpoint_url,
            ca_bundle=str(self.ca_bundle) if self.ca_bundle else None,
            storage_class=self.storage_class,
            kms_key=self.kms_key,
            request_timeout=self.request_timeout,
            connections=self.connections,
            single_writer=self.single_writer,
        )


def load_settings(flags: Mapping[str, object]) -> Settings:
    """`flags` are named as the fields are, and `config` among them names the file. None stands for not given."""
    given = {name: value for name, value in flags.items() if value is not None}
    variables = _variables()
    file = given.pop("config", variables.pop("config", None))
    keys = _read_file(Path(os.path.expanduser(str(file)))) if file else {}
    try:
        return Settings.model_validate(keys | variables | given)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        flag = name.replace("_", "-")
        where = f"--{flag}" if name in given else _PREFIX + name.upper() if name in variables else f"{flag} in {file}"
        # The value is not echoed: a secret may have been pasted into the wrong place.
        cause = _unknown(name) if first["type"] == "extra_forbidden" else first["msg"].removeprefix("Value error, ")
        raise UsageError(f"{shown(where)}: {cause[0].lower()}{cause[1:]}") from None


def handed_on(settings: Settings) -> dict[str, str]:
    """Our environment, with every setting that was given and is not `Own`, so that a child reaches the same store."""

    def text(value: object) -> str:
        if not isinstance(value, tuple):
            return str(value)
        return joined if _several(joined := ",".join(value)) == list(value) else json.dumps(value)

    ours = {
        _PREFIX + name.upper(): text(value)
        for name, value in settings
        if name in settings.model_fields_set and value is not None and _OWN not in Settings.model_fields[name].metadata
    }
    if file := _variables().get("config"):
        ours[f"{_PREFIX}CONFIG"] = str(Path(os.path.expanduser(str(file))).absolute())
    return {name: value for name, value in os.environ.items() if name.upper() not in ours} | ours


def _variables() -> dict[str, object]:
    """Only names that are settings are looked up, since Kubernetes sets CKPTSYNC_ variables of its own."""
    names = {_PREFIX + name.upper(): name for name in [*Settings.model_fields, "config"]}
    return {names[name.upper()]: text for name, text in os.environ.items() if text and name.upper() in names}


def _read_file(path: Path) -> dict[str, object]:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
        if len(data) > _LARGEST_FILE:
            raise ValueError("it has over 1 MiB")
        keys = tomllib.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise UsageError(f"cannot read the settings in {path}: it is not UTF-8; save it as UTF-8") from None
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"cannot read the settings in {path}: {cause_of(error)}") from None
    named = {key.replace("-", "_"): value for key, value in keys.items()}
    if len(named) < len(keys):
        raise UsageError(f"{path} gives one setting twice, with a dash and with an underscore; keep one")
    # One pattern may hold a comma, and a file has real lists for several.
    return {
        name: [value] if _takes_several(name) and isinstance(value, str) else value for name, value in named.items()
    }


def _takes_several(name: str) -> bool:
    return name in Settings.model_fields and Settings.model_fields[name].default == ()


def _unknown(name: str) -> str:
    near = difflib.get_close_matches(name, Settings.model_fields, 1)
    way_on = f"did you mean {near[0].replace('_', '-')}?" if near else "keys are the flags' names, outside any [table]"
    return f"there is no such setting; {way_on}"
