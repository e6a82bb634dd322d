"""Every setting, declared once: its flag, variable, TOML key, help and row in the reference follow from that."""

from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Final, Literal, NamedTuple, TypeVar

from ckptsync.base.digests import Algorithm
from ckptsync.base.layout import layouts
from ckptsync.base.limits import MOST_CONNECTIONS, MOST_WORKERS, USUAL_CONNECTIONS
from ckptsync.errors import UsageError
from ckptsync.settings import values
from ckptsync.settings.values import (
    Address,
    Best,
    Duration,
    Interval,
    LocalPath,
    Parsed,
    Positive,
    Several,
    Size,
    Whole,
    Within,
    Word,
)

if TYPE_CHECKING:
    from ckptsync.stores.spec import Location, StoreSpec

T = TypeVar("T")


class About(NamedTuple):
    takes: str | None
    """What stands for its value in the help; None for a switch."""
    meaning: str
    default: str
    is_common: bool
    """Most people need it, so the help lists it first."""


def setting(
    default: T, takes: str | None, meaning: str, *, shown: str = "", common: bool = False, secret: bool = False
) -> T:
    """`shown` is for a default that is worked out."""
    if isinstance(default, float):
        shown = f"{default / 60:g}m" if default > 60 else f"{default:g}s"
    elif takes and default not in (None, ()):
        shown = str(default)
    return field(default=default, repr=not secret, metadata={"about": About(takes, meaning, shown, common)})


@dataclass(frozen=True, eq=False, repr=False)
class RetentionSettings:
    heading: ClassVar = "Retention"

    keep_last: Positive | None = setting(None, "N", "Keep the newest N checkpoints of each model.", common=True)
    keep_every: Positive | None = setting(None, "STEPS", "Keep those whose step is a multiple of this.")
    keep_best: Annotated[tuple[Annotated[Best, Parsed(values.best)], ...], Parsed(values.several)] = setting(
        (), "METRIC:min|max[:N]", "Keep the best N by this metric; by default, one."
    )
    wait_for: Several = setting((), "CONSUMER", "Keep each until this evaluator has acknowledged it.")


@dataclass(frozen=True, eq=False, repr=False)
class DetectionSettings:
    heading: ClassVar = "Finding checkpoints"

    exclude: Several = setting((), "GLOB", "Never sync what matches, by gitignore rules.", common=True)
    marker: Several = setting((), "NAME", "A directory is a finished checkpoint once it holds this file.")
    checkpoint_glob: Several = setting((), "GLOB", "Count only what matches as checkpoints.")
    layout: Annotated[tuple[Any, ...], Parsed(layouts)] = setting(
        (), "KEYS", "Say what a save is made of: its checkpoints, marker, tracker, step and companions."
    )
    settle: Duration = setting(10.0, "DURATION", "How long a save with no marker must stay unchanged.")


@dataclass(frozen=True, eq=False, repr=False)
class SyncSettings:
    heading: ClassVar = "Syncing"

    resume: bool = setting(False, None, "First do as `resume` does, before the trainer starts.", common=True)
    healthy: bool = setting(False, None, "Resume from the newest checkpoint that is not unhealthy.")
    take_over: Positive | None = setting(
        None, "EPOCH", "Replace the writer of this epoch (see `status`), and go on from this directory."
    )
    drain_timeout: Duration = setting(60.0, "DURATION", "The time for the last uploads before exit.", common=True)
    poll: Interval = setting(5.0, "DURATION", "The longest time between two scans.")
    loose_interval: Duration = setting(12.0, "DURATION", "The shortest time between two uploads of a growing file.")
    pin_budget: Size | None = setting(
        None, "SIZE", "Extra disk for holding saves until they are uploaded.", shown="half of what is free"
    )
    state_dir: LocalPath | None = setting(None, "DIR", "Where to keep state.", shown="beside the run directory")


@dataclass(frozen=True, eq=False, repr=False)
class JobSettings:
    heading: ClassVar = "The command"

    requeue: bool = setting(False, None, "On SIGUSR1 or SIGUSR2, let CMD save, and requeue the SLURM or LSF job.")
    restarts: Whole = setting(0, "N", "If CMD fails, resume and start it again, up to N times.", common=True)
    stall_timeout: Interval | None = setting(None, "DURATION", "Stop CMD once it writes nothing for this long.")
    stop_if_unhealthy: bool = setting(False, None, "Stop CMD, and exit 7, once the latest checkpoint is unhealthy.")
    grace: Duration = setting(120.0, "DURATION", "CMD's time to save after a warning, or to exit when told.")


@dataclass(frozen=True, eq=False, repr=False)
class NodeSettings:
    heading: ClassVar = "Writers and nodes"

    nodes: Annotated[Positive, Within(0, 16384)] | None = setting(
        None, "N", "How many nodes make up the run.", shown="the launcher's"
    )
    node_rank: Whole | None = setting(None, "K", "Which of them this is, from 0.", shown="the launcher's")
    writers: Annotated[Literal["all", "0"], Parsed(lambda value: values.lower(str(value)))] = setting(
        "all", "all|0", "Whether every node saves a part of each checkpoint, or node 0 saves it all."
    )
    own_files: bool = setting(False, None, "Resume with just this node's files of a checkpoint, and its marker.")
    join_timeout: Interval = setting(600.0, "DURATION", "How long to wait for the other nodes to start.")
    node_timeout: Interval = setting(60.0, "DURATION", "The silence after which a node counts as missing.")
    heartbeat: Annotated[Interval, Within(0, 40)] = setting(
        3.0, "DURATION", "The time between two signs of life, 40s at most. An idle watcher gives every 20th."
    )


@dataclass(frozen=True, eq=False, repr=False)
class TransferSettings:
    heading: ClassVar = "Speed"

    workers: Annotated[Positive, Within(0, MOST_WORKERS)] | None = setting(
        None, "N", "Processes that move bytes.", shown="2, and more as the link needs"
    )
    connections: Annotated[Positive, Within(0, MOST_CONNECTIONS)] | None = setting(
        None, "N", "Requests in flight at once.", shown="16, and more if that is faster"
    )
    bwlimit: Size | None = setting(None, "SIZE", "Bytes a second, such as 50M.")
    nice: Annotated[Whole, Within(0, 19)] = setting(
        10, "N", "The niceness of a watcher's workers until the drain, up to 19."
    )
    hash: Annotated[Algorithm, Parsed(values.lower)] = setting(
        "blake3", "blake3|sha256", "The hash that new checkpoints are verified by. Both are always read."
    )
    no_health: bool = setting(False, None, "Do not scan checkpoints for values that are not finite.")
    no_reuse: bool = setting(False, None, "Send every byte, and never have the store copy those that it holds.")


@dataclass(frozen=True, eq=False, repr=False)
class StoreSettings:
    heading: ClassVar = "The store"

    endpoint_url: Annotated[str, Parsed(values.endpoint)] | None = setting(
        None, "URL", "The store's address, if it is not the cloud's own.", common=True
    )
    profile: Word | None = setting(None, "NAME", "On S3, the AWS profile to use.", shown="AWS_PROFILE")
    ca_bundle: LocalPath | None = setting(None, "FILE", "Certificates to trust in place of the usual ones.")
    request_timeout: Interval = setting(30.0, "DURATION", "The silence after which a request is sent again.")
    retry_for: Duration = setting(
        30.0, "DURATION", "How long a request may keep failing. `watch` and `run` never give up."
    )
    storage_class: Word | None = setting(None, "CLASS", "The storage class of the run's files.")
    kms_key: Word | None = setting(None, "KEY", "A customer-managed encryption key.")
    sse: Annotated[str, Parsed(values.one_of("AES256", "aws:kms", "aws:kms:dsse"))] | None = setting(
        None, "KIND", "On S3, the encryption that each write asks for: AES256, aws:kms or aws:kms:dsse."
    )
    acl: Annotated[str, Parsed(values.one_of(*values.CANNED_ACLS))] | None = setting(
        None, "ACL", "On S3, each object's canned ACL, such as bucket-owner-full-control."
    )
    addressing_style: Annotated[str, Parsed(values.one_of("virtual", "path", "auto"))] | None = setting(
        None, "STYLE", "On S3, `virtual` puts the bucket in the host name, and `path` after it.", shown="the profile's"
    )
    no_sign_request: bool = setting(False, None, "Use no credentials, to read a public bucket.")
    requester_pays: bool = setting(False, None, "Accept the charges of a requester-pays bucket, on S3 or GCS.")
    billing_project: Word | None = setting(
        None, "PROJECT", "On GCS, the project that pays for such a bucket.", shown="the credentials'"
    )
    single_writer: bool = setting(False, None, "Accept a store that has no conditional writes.")


@dataclass(frozen=True, eq=False, repr=False)
class OutputSettings:
    heading: ClassVar = "Logs and monitoring"

    metrics: Annotated[Address, Parsed(values.address)] | None = setting(
        None, "HOST:PORT", "Serve /metrics, /healthz and /readyz."
    )
    notify: Annotated[str, Parsed(values.webhook)] | None = setting(
        None, "URL", "POST JSON there when something goes wrong, and when the job ends.", secret=True
    )
    notify_after: Interval = setting(300.0, "DURATION", "How long syncing must be stuck before --notify says so.")
    log_format: Annotated[Literal["text", "json"], Parsed(values.lower)] = setting(
        "text", "text|json", "The form of the log."
    )
    verdict_file: LocalPath | None = setting(
        None, "FILE", "Write the final `safe` or `NOT safe` there too, up to 4,096 bytes."
    )
    fence_file: LocalPath | None = setting(
        None, "FILE", "If another writer takes over, create this file, and exit 4 only at SIGTERM."
    )


@dataclass(frozen=True)
class Settings(
    RetentionSettings,
    DetectionSettings,
    SyncSettings,
    JobSettings,
    NodeSettings,
    TransferSettings,
    StoreSettings,
    OutputSettings,
):
    """All of them. A class that needs one group asks for that one. `settings.loading` checks values."""

    __pydantic_config__: ClassVar = {"allow_inf_nan": False}

    dest: str | None = None
    given: frozenset[str] = field(default=frozenset(), compare=False)
    """The names of those that were not left at their defaults."""

    @property
    def location(self) -> "Location":
        from ckptsync.stores.spec import Location

        if self.dest is None:
            raise UsageError("give a destination, such as s3://bucket/prefix, as DEST or in CKPTSYNC_DEST")
        return Location.parse(self.dest)

    def store_spec(self, location: "Location") -> "StoreSpec":
        from ckptsync.stores.spec import StoreSpec

        same: dict[str, Any] = {each.name: getattr(self, each.name) for each in fields(StoreSpec) if each.name in ABOUT}
        same["ca_bundle"] = self.ca_bundle and str(self.ca_bundle)
        same["connections"] = self.connections or USUAL_CONNECTIONS
        return StoreSpec(location, **same)


GROUPS: Final = {vars(group)["heading"]: tuple(each.name for each in fields(group)) for group in Settings.__bases__}
"""By heading."""
ABOUT: Final[dict[str, About]] = {each.name: each.metadata["about"] for each in fields(Settings) if each.metadata}


def names_in(*groups: type) -> tuple[str, ...]:
    return tuple(each.name for group in groups for each in fields(group))


def takes_several(name: str) -> bool:
    return name in ABOUT and getattr(Settings, name) == ()
