"""Where things lie in a destination, and how a local path becomes a key."""

import os
import re
from typing import Final

from ckptsync.disk.scan import Kind

OWN: Final = ".ckptsync/"
POINTER: Final = ".ckptsync/latest"
PENDING_WORK: Final = ".ckptsync/notes/"
GROUP: Final = ".ckptsync/group/"
ANSWERS: Final = f"{GROUP}answers/"
TAGS: Final = ".ckptsync/tags/"
DELETED: Final = ".ckptsync/deleted/"
TAILS: Final = ".ckptsync/tails/"
LEFTOVERS: Final = "_epochs/"
NODES: Final = "_nodes/"
RESERVED: Final = (OWN, LEFTOVERS, NODES)

_SUFFIXES: Final[dict[Kind, str]] = {"symlink": ".symlink", "dir": ".emptydir", "file": ""}
# What some store refuses or alters, or what would read as one of our own names. `%` alone stays as it is.
_UNSAFE: Final = re.compile(
    r"""[\x00-\x1f\x7f-\x9f\\\ud800-\udfff\ufffe\uffff]
    | %(?=~)
    | \.(?=/|\Z)
    | \.(?=(?:symlink|emptydir)(?:/|\Z))
    | \.(?<=/\.)(?=ckptsync/latest\Z)
    | \A(?=(?:\.ckptsync|_epochs|_nodes)(?:/|\Z)).""",
    re.VERBOSE,
)
_ESCAPED: Final = re.compile(rb"%~([0-9A-F]{2})")


def mirrored(path: str, kind: Kind = "file") -> str:
    """The key that mirrors a path."""
    escaped = _UNSAFE.sub(lambda unsafe: "".join(f"%~{byte:02X}" for byte in os.fsencode(unsafe[0])), path)
    return escaped + _SUFFIXES[kind]


def path_of(key: str) -> tuple[str, Kind]:
    """Undoes `mirrored`. The key may be anyone's, so the path is not yet known to be safe."""
    kind = next(kind for kind, suffix in _SUFFIXES.items() if key.endswith(suffix))
    name = os.fsencode(key.removesuffix(_SUFFIXES[kind]))
    return os.fsdecode(_ESCAPED.sub(lambda escape: bytes.fromhex(escape[1].decode()), name)), kind


def versioned_prefix(save_id: str) -> str:
    return f".ckptsync/data/{save_id}/"


def versioned(save_id: str, node: int, mirrored_key: str) -> str:
    return f"{versioned_prefix(save_id)}{node}/{mirrored_key}"


def trainer_pointer(save_id: str, sha256: str) -> str:
    return f"{versioned_prefix(save_id)}pointers/{sha256}"


def point(lead_id: str) -> str:
    return f"{versioned_prefix(lead_id)}point"


def manifest(save_id: str) -> str:
    return f".ckptsync/manifests/{save_id}.json"


def save_of(key: str) -> str | None:
    """The id in a versioned key, or in a manifest's."""
    found = re.match(r"\.ckptsync/(?:data/([^/]+)/|manifests/([^/]+)\.json\Z)", key)
    return found and (found[1] or found[2])


def page(page_id: str) -> str:
    return f".ckptsync/history/{page_id}.json"


def heartbeat(epoch: int) -> str:
    return f".ckptsync/heartbeats/{epoch}"


def left_by(epoch: int, mirrored_key: str) -> str:
    return f"{LEFTOVERS}{epoch}/{mirrored_key}"


def loose_of(rank: int) -> str:
    return f"{NODES}{rank}/" if rank else ""


def rank_of(loose_key: str) -> int:
    found = re.match(rf"{NODES}([0-9]{{1,9}})/", loose_key)
    return int(found[1]) if found else 0


def tail(token: str, plain_key: str) -> str:
    return f"{TAILS}{token}/{plain_key}"


def extended_by(tail_key: str) -> str:
    return tail_key.removeprefix(TAILS).partition("/")[2]


def deleted(rank: int) -> str:
    return f"{DELETED}{rank}"


def announcement(rank: int) -> str:
    return f"{GROUP}members/{rank}"


def local_point(epoch: int) -> str:
    return f"{GROUP}points/{epoch}"


def offers(epoch: int) -> str:
    return f"{GROUP}offers/{epoch}"


def restart_request(epoch: int) -> str:
    return f"{GROUP}knocks/{epoch}"


def answers(save_id: str) -> str:
    return f"{ANSWERS}{save_id}/"


def sign_of_life(rank: int) -> str:
    return f"{GROUP}alive/{rank}"


def shares(epoch: int) -> str:
    return f"{GROUP}shares/{epoch}/"


def flushes(epoch: int) -> str:
    return f"{GROUP}flushes/{epoch}/"


def epoch_of_message(key: str) -> int | None:
    """For a key under `shares` or `flushes`."""
    found = re.match(rf"{re.escape(GROUP)}(?:shares|flushes)/([0-9]{{1,19}})/", key)
    return int(found[1]) if found else None
