"""What people have set for the AWS CLI, and the kinds of bucket that only AWS has. No request leaves the process."""

import hashlib
import io
import json
import os
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qs, urlsplit

import pytest
from botocore.awsrequest import AWSResponse
from botocore.retries.standard import ThrottledRetryableChecker, TransientRetryableChecker
from urllib3 import HTTPResponse

from ckptsync.errors import UsageError
from ckptsync.stores import open_store
from ckptsync.stores.base import MIN_PART_SIZE, Body, Denied, Expect, Stat, StoreError, Transient
from ckptsync.stores.spec import Location, StoreSpec
from tests.support.objects import put, read
from tests.support.relay import keep_to_loopback

pytestmark = pytest.mark.quick

LATER = f"{datetime.now(UTC) + timedelta(days=1):%Y-%m-%dT%H:%M:%SZ}"
AGREEABLE = f"""<R><ETag>"e"</ETag><UploadId>u</UploadId><IsTruncated>false</IsTruncated>
    <ChecksumCRC32C>AAAAAA==</ChecksumCRC32C><Credentials><AccessKeyId>session-id</AccessKeyId>
    <SecretAccessKey>s</SecretAccessKey><SessionToken>session-token</SessionToken><Expiration>{LATER}</Expiration>
    </Credentials></R>""".encode()
ACCESS_POINT = "arn:aws:s3:us-west-2:123456789012:accesspoint/team"


class Aws:
    """Stands in for the SDK's transport."""

    def __init__(self, config):
        self.config, self.sent, self.answer = config, [], lambda request: (200, AGREEABLE)

    def send(self, request):
        self.sent.append(request)
        status, body = self.answer(request)
        headers = {"etag": '"e"', "content-length": str(len(body))}
        return AWSResponse(request.url, status, headers, HTTPResponse(io.BytesIO(body), preload_content=False))

    def header(self, name):
        found = (request.headers.get(name) for request in self.sent)
        return [value.decode() if isinstance(value, bytes) else value for value in found]


@pytest.fixture
def aws(monkeypatch, tmp_path):
    keep_to_loopback(monkeypatch)
    aws = Aws(tmp_path / "config")
    monkeypatch.setattr("botocore.httpsession.URLLib3Session.send", lambda _, request: aws.send(request))
    os.environ.update(AWS_ACCESS_KEY_ID="id", AWS_SECRET_ACCESS_KEY="secret", AWS_CONFIG_FILE=str(aws.config))
    return aws


def opened(url="s3://runs/a", **settings):
    return open_store(StoreSpec(Location.parse(url), **settings))


def without_keys():
    del os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]


def every_request(store):
    body = Body.of(b"data", "crc32c")
    store.put("key", body, Expect.ABSENT, {})
    store.put_part("dir/key", store.begin("dir/key", {}), 1, body)
    store.copy("key", Stat(MIN_PART_SIZE + 1, '"e"'), "copy", Expect.ABSENT, {})
    store.get("key", 0, 1)
    store.list("")
    store.discard("dir/key")
    store.delete("key")


@pytest.mark.parametrize(
    ("url", "profile", "env", "address"),
    [
        ("s3://runs", "region = eu-west-3", {}, "runs.s3.eu-west-3.amazonaws.com"),
        (
            "s3://runs",
            "region = eu-west-3",
            {"AWS_REGION": "us-east-2", "AWS_DEFAULT_REGION": "us-west-1"},
            "runs.s3.us-east-2.amazonaws.com",
        ),
        ("s3://a.b", "region = eu-west-3", {}, "s3.eu-west-3.amazonaws.com/a.b"),
        ("s3://runs", "region = us-west-2\nuse_fips_endpoint = true", {}, "runs.s3-fips.us-west-2.amazonaws.com"),
        (
            "s3://runs",
            "region = us-west-2",
            {"AWS_USE_DUALSTACK_ENDPOINT": "true"},
            "runs.s3.dualstack.us-west-2.amazonaws.com",
        ),
        ("s3://runs", "endpoint_url = https://store.example", {}, "store.example/runs"),
        (
            "s3://runs",
            "endpoint_url = https://store.example\ns3 =\n  addressing_style = virtual",
            {},
            "runs.store.example",
        ),
        ("s3://runs", "", {"AWS_ENDPOINT_URL_S3": "https://store.example/x"}, "store.example/x/runs"),
        (f"s3://{ACCESS_POINT}", "", {}, "team-123456789012.s3-accesspoint.us-west-2.amazonaws.com"),
        (
            "arn:aws:s3::123456789012:accesspoint/mfzwi23gnjvgw.mrap",
            "",
            {},
            "mfzwi23gnjvgw.mrap.accesspoint.s3-global.amazonaws.com",
        ),
    ],
)
def test_the_profile_and_the_variables_say_where_a_bucket_is(aws, url, profile, env, address):
    aws.config.write_text(f"[profile lab]\n{profile}\n")
    os.environ.update(env, AWS_PROFILE="lab")
    opened(f"{url}/a").delete("key")
    assert [request.url for request in aws.sent] == [f"https://{address}/a/key"]


def test_a_store_that_refuses_path_style_names_the_option_that_works(aws):
    refusal = 400, b"<Error><Code>PathStyleRequestNotAllowed</Code></Error>"
    aws.answer = lambda request: refusal if "//store.example" in request.url else (200, AGREEABLE)
    with pytest.raises(StoreError, match="--addressing-style virtual"):
        read(opened(endpoint_url="https://store.example"), "key")
    assert read(opened(endpoint_url="https://store.example", addressing_style="virtual"), "key") == AGREEABLE


def test_a_copy_through_an_access_point_names_its_source_by_it(aws):
    every_request(opened(f"s3://{ACCESS_POINT}/a"))
    [source] = filter(None, aws.header("x-amz-copy-source"))
    assert source.replace("%3A", ":") == f"{ACCESS_POINT}/object/a/key"


def test_s3_express_gets_a_session_and_nothing_that_it_lacks(aws):
    os.environ["AWS_REGION"] = "us-west-2"
    every_request(opened("s3://runs--usw2-az1--x-s3/a"))
    urls = [urlsplit(request.url) for request in aws.sent]
    assert {url.netloc for url in urls} == {"runs--usw2-az1--x-s3.s3express-usw2-az1.us-west-2.amazonaws.com"}
    assert (urls[0].query, aws.header("x-amz-s3session-token")[:2]) == ("session", [None, "session-token"])
    assert not any(aws.header("content-md5"))
    assert [prefix for url in urls for prefix in parse_qs(url.query).get("prefix", ())] == ["a/", "a/dir/"]
    [completion] = (request for request in aws.sent if request.method == "POST" and "uploadId" in request.url)
    assert b"<ChecksumCRC32C>" in completion.body


def test_every_request_accepts_the_charges(aws):
    every_request(opened(requester_pays=True))
    assert set(aws.header("x-amz-request-payer")) == {"requester"}


@pytest.mark.parametrize(
    ("settings", "kind"), [({"sse": "AES256"}, "AES256"), ({"sse": "aws:kms:dsse", "kms_key": "k"}, "aws:kms:dsse")]
)
def test_a_policy_that_demands_encryption_and_an_acl_is_met(aws, settings, kind):
    def policy(request):
        creates = request.url.endswith("?uploads") or (request.method == "PUT" and "?" not in request.url)
        given = aws.header("x-amz-server-side-encryption")[-1], aws.header("x-amz-acl")[-1]
        is_met = given == ((kind, "bucket-owner-full-control") if creates else (None, None))
        return (200, AGREEABLE) if is_met else (403, b"<Error><Code>AccessDenied</Code></Error>")

    aws.answer = policy
    with pytest.raises(Denied, match="--sse, --kms-key or --acl"):
        put(opened(), "key", b"data")
    every_request(opened(acl="bucket-owner-full-control", **settings))


@pytest.mark.parametrize(
    ("url", "settings"), [("gs://b", {"sse": "AES256"}), ("s3://b", {"sse": "AES256", "kms_key": "k"})]
)
def test_encryption_that_cannot_be_had_is_refused(url, settings):
    with pytest.raises(UsageError, match="--sse"):
        opened(url, **settings)


def test_every_code_that_the_sdk_retries_is_transient(aws):
    store = opened()
    for code in ThrottledRetryableChecker._THROTTLED_ERROR_CODES + TransientRetryableChecker._TRANSIENT_ERROR_CODES:
        aws.answer = lambda _, code=code: (400, f"<Error><Code>{code}</Code></Error>".encode())
        with pytest.raises(Transient):
            store.get("key", 0, 1)


def test_a_profile_made_by_aws_login_works_and_says_when_to_log_in_again(aws, tmp_path):
    from cryptography.hazmat.primitives import serialization as forms
    from cryptography.hazmat.primitives.asymmetric import ec

    without_keys()
    user = "arn:aws:iam::123456789012:user/me"
    aws.config.write_text(f"[default]\nlogin_session = {user}\nregion = us-east-1\n")
    os.environ["AWS_LOGIN_CACHE_DIRECTORY"] = str(tmp_path)
    with pytest.raises(Denied, match="aws login"):
        opened().delete("key")
    key = ec.generate_private_key(ec.SECP256R1())
    pem = key.private_bytes(forms.Encoding.PEM, forms.PrivateFormat.TraditionalOpenSSL, forms.NoEncryption())
    token = {"accessKeyId": "logged-in", "secretAccessKey": "s", "sessionToken": "t", "accountId": "1"}
    cached = {
        "accessToken": token | {"expiresAt": LATER},
        "refreshToken": "r",
        "dpopKey": pem.decode(),
        "clientId": "c",
    }
    (tmp_path / f"{hashlib.sha256(user.encode()).hexdigest()}.json").write_text(json.dumps(cached))
    opened().delete("key")
    assert "Credential=logged-in/" in aws.header("authorization")[-1]


def test_an_sso_profile_works_and_says_when_to_log_in_again(aws, tmp_path, monkeypatch):
    without_keys()
    monkeypatch.setattr("botocore.credentials.SSOProvider._SSO_TOKEN_CACHE_DIR", str(tmp_path))
    start = "https://lab.example/start"
    aws.config.write_text(
        f"[default]\nsso_start_url = {start}\nsso_region = us-east-1\nsso_account_id = 1\nsso_role_name = trainer\n"
    )
    with pytest.raises(Denied, match="aws sso login"):
        opened().delete("key")
    cached = {"accessToken": "t", "expiresAt": LATER}
    (tmp_path / f"{hashlib.sha1(start.encode()).hexdigest()}.json").write_text(json.dumps(cached))
    role = {"accessKeyId": "by-sso", "secretAccessKey": "s", "sessionToken": "t", "expiration": 4102444800000}
    aws.answer = lambda request: (
        200,
        json.dumps({"roleCredentials": role}).encode() if ".sso." in request.url else b"",
    )
    opened().delete("key")
    assert "Credential=by-sso/" in aws.header("authorization")[-1]
