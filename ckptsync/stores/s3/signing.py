"""Signature Version 4, and the values that it takes. They are plain, so a worker can be given them."""

import hashlib
import hmac
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple


@dataclass(frozen=True)
class Access:
    """Where a bucket is, the way there, and who is asking."""

    origin: str
    """`https://host[:port]`"""
    path: str
    """What goes before a key and its slash: empty, or ending in the bucket's name."""
    region: str
    ca_bundle: str
    proxy: str | None = field(repr=False)
    key_id: str = field(repr=False)
    secret: str = field(repr=False)
    token: str | None = field(repr=False)
    good_for: float
    """Seconds after which to ask again."""


class Ask(NamedTuple):
    refused: Access | None = None
    region: str | None = None
    """Where the store has said that the bucket is."""


FindAccess = Callable[[Ask], Access]


def signed(
    access: Access, method: str, path: str, query: str, headers: Mapping[str, str], payload_hash: str
) -> dict[str, str]:
    """The headers to send. `path` and `query` are already escaped and in order, and header names in lower case."""
    moment = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    scope = f"{moment[:8]}/{access.region}/s3/aws4_request"
    sent = {
        **headers,
        "host": access.origin.partition("://")[2],
        "x-amz-content-sha256": payload_hash,
        "x-amz-date": moment,
    }
    if access.token:
        sent["x-amz-security-token"] = access.token
    names = sorted(sent)
    listed = ";".join(names)
    lines = [f"{name}:{' '.join(sent[name].split())}" for name in names]
    request = "\n".join([method, path, query, *lines, "", listed, payload_hash])
    text = f"AWS4-HMAC-SHA256\n{moment}\n{scope}\n{hashlib.sha256(request.encode()).hexdigest()}"
    signature = hmac.digest(_key(access.secret, scope), text.encode(), "sha256").hex()
    sent["authorization"] = (
        f"AWS4-HMAC-SHA256 Credential={access.key_id}/{scope}, SignedHeaders={listed}, Signature={signature}"
    )
    return sent


@lru_cache(maxsize=4)
def _key(secret: str, scope: str) -> bytes:
    key = f"AWS4{secret}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    return key
