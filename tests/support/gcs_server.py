"""A server for GCS's JSON API. The installable ones ignore preconditions, so a test of those there proves nothing."""

import gzip
import json
import re
import secrets
import ssl
import threading
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote

from tests.support.gcs_objects import GcsBucket, Json, Refusal, require_generation
from tests.support.local_http import Answer, Call, LocalHttp


@dataclass
class _ResumableUpload:
    given: Json
    query: dict[str, str]
    data: bytearray = field(default_factory=bytearray)
    result: Json | None = None


class GcsServer(LocalHttp):
    def __init__(self, tls: ssl.SSLContext | None = None) -> None:
        super().__init__(self._answer, tls)
        self.buckets: dict[str, GcsBucket] = {}
        self.refresh_tokens: set[str] | None = None
        """If set, every request needs an access token, which `/token` gives for one of these."""
        self.access_tokens: set[str] = set()
        """Clear it to expire them all."""
        self.token_lifetime = 3600
        self._uploads: dict[str, _ResumableUpload] = {}
        self._lock = threading.Lock()

    def new_bucket(self) -> GcsBucket:
        name = f"bucket-{secrets.token_hex(6)}"
        return self.buckets.setdefault(name, GcsBucket(name))

    def _answer(self, call: Call) -> Answer:
        try:
            with self._lock:
                return self._token(call) if call.path == "/token" else self._route(call)
        except Refusal as refusal:
            status, message = refusal.status, refusal.message
        except (ValueError, KeyError) as error:
            status, message = 400, f"Parse Error: {error!r}"
        if call.query.get("alt") == "media":
            return Answer(status, message.encode(), {"Content-Type": "text/html"})
        return Answer.json({"error": {"code": status, "message": message}}, status)

    def _token(self, call: Call) -> Answer:
        if dict(parse_qsl(call.body.decode())).get("refresh_token") not in (self.refresh_tokens or ()):
            return Answer.json({"error": "invalid_grant", "error_description": "Token has been revoked."}, 400)
        self.access_tokens.add(token := secrets.token_hex(16))
        return Answer.json({"access_token": token, "expires_in": self.token_lifetime, "token_type": "Bearer"})

    def _route(self, call: Call) -> Answer:
        token = call.headers.get("Authorization", "").removeprefix("Bearer ")
        if self.refresh_tokens is not None and token not in self.access_tokens:
            raise Refusal(401, "Invalid Credentials")
        route = re.fullmatch(r"(/upload|/download)?/storage/v1/b/([^/]+)(.*)", call.path)
        if route is None:
            raise Refusal(404, "Not Found")
        if (bucket := self.buckets.get(route[2])) is None:
            raise Refusal(404, "The specified bucket does not exist.")
        query = call.query
        match call.method, route[1], [unquote(segment) for segment in route[3].split("/")[1:]]:
            case "GET", None, []:
                raise Refusal(403, "The caller does not have storage.buckets.get access.")
            case "GET", None, ["o"]:
                return Answer.json(bucket.page(query))
            case "GET", _, ["o", name]:
                return self._read(bucket, name, call)
            case "DELETE", None, ["o", name]:
                bucket.delete(name, query)
                return Answer(204)
            case "POST", None, ["o", name, "compose"]:
                return Answer.json(bucket.compose(name, json.loads(call.body), query))
            case "POST", None, ["o", source, "rewriteTo", "b", bucket.name, "o", name]:
                return Answer.json(bucket.rewrite(source, name, json.loads(call.body or "{}"), query))
            case "POST", "/upload", ["o"] if query["uploadType"] == "multipart":
                given, data = _multipart(call)
                return Answer.json(bucket.write(given["name"], data, given, query))
            case "POST", "/upload", ["o"] if query["uploadType"] == "resumable":
                return self._begin_resumable(bucket, call)
            case "PUT", "/upload", ["o"]:
                return self._continue_resumable(bucket, call)
        raise Refusal(501, f"This server does not do {call.method} {call.path}")

    def _read(self, bucket: GcsBucket, name: str, call: Call) -> Answer:
        found = bucket.find(name, call.query.get("generation"))
        require_generation(found, call.query.get("ifGenerationMatch"))
        if call.query.get("alt") != "media":
            return Answer.json(found.resource)
        # As on the service, a download has no header for the object's own metadata.
        headers = {"X-Goog-Generation": found.generation, "X-Goog-Hash": f"crc32c={found.resource['crc32c']}"}
        if found.resource.get("contentEncoding") == "gzip":
            headers["X-Goog-Stored-Content-Encoding"] = "gzip"
            if "gzip" not in call.headers.get("Accept-Encoding", ""):
                return Answer(200, gzip.decompress(found.data), headers)
            headers["Content-Encoding"] = "gzip"
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", call.headers.get("Range", ""))
        if span is None:
            return Answer(200, found.data, headers)
        size, start = len(found.data), int(span[1])
        if start >= size:
            raise Refusal(416, "The requested range cannot be satisfied.")
        end = min(int(span[2] or size) + 1, size)
        return Answer(206, found.data[start:end], headers | {"Content-Range": f"bytes {start}-{end - 1}/{size}"})

    def _begin_resumable(self, bucket: GcsBucket, call: Call) -> Answer:
        given = json.loads(call.body)
        require_generation(bucket.objects.get(given["name"]), call.query.get("ifGenerationMatch"))
        self._uploads[upload := secrets.token_hex(8)] = _ResumableUpload(given, call.query)
        # From the Host header, so that a client behind a proxy stays behind it.
        origin = f"{self.endpoint.partition(':')[0]}://{call.headers['Host']}"
        return Answer(200, headers={"Location": f"{origin}{call.path}?uploadType=resumable&upload_id={upload}"})

    def _continue_resumable(self, bucket: GcsBucket, call: Call) -> Answer:
        upload = self._uploads[call.query["upload_id"]]
        if upload.result is None:
            whole = f"bytes 0-0/{len(call.body)}"
            span, _, total = call.headers.get("Content-Range", whole).removeprefix("bytes ").partition("/")
            start = len(upload.data) if span == "*" else int(span.partition("-")[0])
            if start > len(upload.data):
                raise Refusal(503, "The chunk begins after the bytes that have arrived.")
            upload.data += call.body[len(upload.data) - start :]
            if total != str(len(upload.data)):
                return Answer(308, headers={"Range": f"bytes=0-{len(upload.data) - 1}"} if upload.data else {})
            hashes = dict(re.findall(r"(crc32c|md5)=([^,]+)", call.headers.get("X-Goog-Hash", "")))
            given = upload.given | {{"md5": "md5Hash"}.get(kind, kind): value for kind, value in hashes.items()}
            # The condition is checked again, as the object appears.
            upload.result = bucket.write(given["name"], bytes(upload.data), given, upload.query)
            upload.data.clear()
        return Answer.json(upload.result)


def _multipart(call: Call) -> tuple[Json, bytes]:
    body, boundary = call.body, f"\r\n--{call.headers.get_boundary()}".encode()
    between = body.index(boundary)
    resource = body[body.index(b"\r\n\r\n") + 4 : between]
    return json.loads(resource), body[body.index(b"\r\n\r\n", between) + 4 : body.rindex(boundary + b"--")]
