"""What Google Cloud Storage keeps, and the rules that it holds each write to. No HTTP here."""

import base64
import hashlib
import itertools
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import google_crc32c

Json = dict[str, Any]

_CLASSES = ("STANDARD", "NEARLINE", "COLDLINE", "ARCHIVE")
_generations = itertools.count(time.time_ns() // 1000)


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        self.status, self.message = status, message


@dataclass(frozen=True)
class Object:
    data: bytes
    resource: Json
    written_at: float

    @property
    def generation(self) -> str:
        return self.resource["generation"]


def require_generation(found: Object | None, expected: object) -> None:
    if expected is not None and str(expected) != (found.generation if found else "0"):
        raise Refusal(412, "At least one of the pre-conditions you specified did not hold.")


class GcsBucket:
    def __init__(self, name: str) -> None:
        self.name = name
        self.objects: dict[str, Object] = {}
        self.seconds_between_writes = 0.0
        """Set to 1 for the service's limit on writes to one name."""
        self.clock_ahead = 0.0
        self.page_size = 25
        self.bytes_per_rewrite = 4 << 20
        self.deleted: list[str] = []
        """By a request of its own, which the service may charge for; not by a compose."""

    def find(self, name: str, generation: object = None) -> Object:
        found = self.objects.get(name)
        if found is None or (generation is not None and str(generation) != found.generation):
            raise Refusal(404, f"No such object: {self.name}/{name}")
        return found

    def write(self, name: str, data: bytes, given: Json, query: Mapping[str, str], components: int = 0) -> Json:
        if not 0 < len(name.encode()) <= 1024:
            raise Refusal(400, "The maximum object length is 1024 characters.")
        old = self.objects.get(name)
        require_generation(old, query.get("ifGenerationMatch"))
        if old and time.monotonic() - old.written_at < self.seconds_between_writes:
            raise Refusal(429, f"The object {self.name}/{name} exceeded the rate limit for object mutation operations.")
        hashes = {"crc32c": _base64(google_crc32c.value(data).to_bytes(4))}
        if not components:
            hashes["md5Hash"] = _base64(hashlib.md5(data).digest())
        for field, label in (("crc32c", "CRC32C"), ("md5Hash", "MD5 hash")):
            if field in given and given[field] != hashes.get(field):
                raise Refusal(400, f'Provided {label} "{given[field]}" doesn\'t match calculated {label}.')
        if given.get("storageClass", "STANDARD") not in _CLASSES:
            raise Refusal(400, "Invalid argument.")
        optional = {field: given.get(field) for field in ("contentType", "contentEncoding", "metadata")}
        optional |= {"kmsKeyName": query.get("kmsKeyName"), "componentCount": components}
        resource = {
            "kind": "storage#object",
            "bucket": self.name,
            "name": name,
            "size": str(len(data)),
            "generation": str(next(_generations)),
            "metageneration": "1",
            "updated": f"{datetime.fromtimestamp(time.time() + self.clock_ahead, UTC):%Y-%m-%dT%H:%M:%S.%f}"[:-3] + "Z",
            "storageClass": given.get("storageClass", "STANDARD"),
            **hashes,
            **{field: value for field, value in optional.items() if value},
        }
        self.objects[name] = Object(data, resource, time.monotonic())
        return resource

    def delete(self, name: str, query: Mapping[str, str]) -> None:
        require_generation(self.find(name, query.get("generation")), query.get("ifGenerationMatch"))
        del self.objects[name]
        self.deleted.append(name)

    def page(self, query: Mapping[str, str]) -> Json:
        prefix, after = query.get("prefix", ""), bytes.fromhex(query.get("pageToken", ""))
        names = {name for name in self.objects if name.startswith(prefix)}
        folders = set()
        if delimiter := query.get("delimiter"):
            nested = {name for name in names if delimiter in name[len(prefix) :]}
            folders = {name[: name.index(delimiter, len(prefix)) + 1] for name in nested}
            names = names - nested | folders
        names = sorted(name for name in names if name.encode() > after)
        size = min(self.page_size, int(query.get("maxResults", 1000)))
        page: Json = {"kind": "storage#objects"}
        if items := [self.objects[name].resource for name in names[:size] if name not in folders]:
            page["items"] = items
        if prefixes := [name for name in names[:size] if name in folders]:
            page["prefixes"] = prefixes
        if len(names) > size:
            page["nextPageToken"] = names[size - 1].encode().hex()
        return page

    def compose(self, name: str, request: Json, query: Mapping[str, str]) -> Json:
        wanted = request["sourceObjects"]
        if not 1 <= len(wanted) <= 32:
            raise Refusal(400, f"The number of source components provided ({len(wanted)}) exceeds the maximum (32)")
        sources = [self.find(source["name"], source.get("generation")) for source in wanted]
        for source, asked in zip(sources, wanted, strict=True):
            require_generation(source, asked.get("objectPreconditions", {}).get("ifGenerationMatch"))
        given = {"storageClass": sources[0].resource["storageClass"]} | request.get("destination", {})
        if any(source.resource["storageClass"] != given["storageClass"] for source in sources):
            raise Refusal(400, "The sources and the destination must have the same storage class.")
        components = sum(source.resource.get("componentCount", 1) for source in sources)
        resource = self.write(name, b"".join(source.data for source in sources), given, query, components)
        if request.get("deleteSourceObjects"):
            for source in wanted:
                self.objects.pop(source["name"], None)
        return resource

    def rewrite(self, source_name: str, name: str, given: Json, query: Mapping[str, str]) -> Json:
        """Both conditions are checked at every call, the last included."""
        source = self.find(source_name, query.get("sourceGeneration"))
        require_generation(source, query.get("ifSourceGenerationMatch"))
        require_generation(self.objects.get(name), query.get("ifGenerationMatch"))
        generation, _, copied = query.get("rewriteToken", f"{source.generation}-0").partition("-")
        if generation != source.generation:
            raise Refusal(400, "Invalid argument: the rewrite token is for another source.")
        done = min(int(copied) + self.bytes_per_rewrite, len(source.data))
        reply = {"totalBytesRewritten": str(done), "objectSize": str(len(source.data))}
        if done < len(source.data):
            return reply | {"done": False, "rewriteToken": f"{generation}-{done}"}
        inherited = {field: source.resource.get(field) for field in ("contentType", "contentEncoding", "metadata")}
        key = {"kmsKeyName": query.get("destinationKmsKeyName", "")}
        components = source.resource.get("componentCount", 0)
        resource = self.write(name, source.data, given or inherited, {**query, **key}, components)
        return reply | {"done": True, "resource": resource}


def _base64(digest: bytes) -> str:
    return base64.b64encode(digest).decode()
