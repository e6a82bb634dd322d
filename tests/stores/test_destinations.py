"""Destinations and durations, as people paste and type them."""

import os
from dataclasses import replace

import pytest

from ckptsync.base.units import seconds
from ckptsync.errors import UsageError
from ckptsync.stores.azure.client import AzureClient
from ckptsync.stores.spec import Location, StoreSpec
from tests.support.objects import put, read

ACCESS_POINT = "arn:aws:s3:us-west-2:123456789012:accesspoint/team"
IN_AN_ACCOUNT = "az://runs@lab.blob.core.windows.net/a b"


@pytest.mark.quick
@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("s3a://runs/a/", "s3://runs/a"),
        (" S3N://runs//a\n", "s3://runs/a"),
        ("gcs://runs/a", "gs://runs/a"),
        ("abfs://runs/a", "az://runs/a"),
        ("abfss://runs@lab.dfs.core.windows.net/a b", IN_AN_ACCOUNT),
        ("wasbs://runs@LAB.blob.core.windows.net/a b/", IN_AN_ACCOUNT),
        ("https://lab.blob.core.windows.net/runs/a%20b", IN_AN_ACCOUNT),
        ("https://lab.dfs.core.chinacloudapi.cn/runs", "az://runs@lab.blob.core.chinacloudapi.cn"),
        (f"{ACCESS_POINT}/a", f"s3://{ACCESS_POINT}/a"),
        (f"s3://{ACCESS_POINT}", f"s3://{ACCESS_POINT}"),
    ],
)
def test_a_pasted_destination_is_shown_in_a_form_that_reads_back(typed, meant):
    assert str(Location.parse(typed)) == meant
    assert Location.parse(meant) == Location.parse(typed)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("https://lab.blob.core.windows.net/runs/a?sv=1&sig=hunter2", "AZURE_STORAGE_SAS_TOKEN"),
        ("abfss://runs@lab.dfs.core.windows.net/a?sig=hunter2", "AZURE_STORAGE_SAS_TOKEN"),
        ("https://lab.blob.core.windows.net/", "bucket's name"),
        ("https://lab.blob.core.windows.net/runs/%2E%2E/a", "segment"),
        ("https://lab.blob.core.windows.net.example/runs", "--endpoint-url"),
        ("https://me:hunter2@minio.example/runs", "--endpoint-url"),
        ("abfss://runs@elsewhere.example/a", "ACCOUNT.blob"),
        ("s3a://me:hunter2@runs/a", "bucket's name"),
        ("r2://runs/a", "--endpoint-url"),
    ],
)
def test_a_destination_that_cannot_be_used_gets_advice_and_is_not_echoed(typed, advice):
    with pytest.raises(UsageError, match=advice) as raised:
        Location.parse(typed)
    assert "hunter2" not in str(raised.value)


@pytest.mark.quick
def test_the_account_in_a_destination_is_the_one_that_is_asked():
    def address():
        with AzureClient(StoreSpec(Location.parse(IN_AN_ACCOUNT))).calling("") as azure:
            return azure.container.url

    os.environ.update(AZURE_STORAGE_ACCOUNT="another", AZURE_STORAGE_KEY="a2V5")
    assert address() == "https://lab.blob.core.windows.net/runs"
    os.environ["AZURE_STORAGE_CONNECTION_STRING"] = "AccountName=lab;AccountKey=a2V5"
    assert address() == "https://lab.blob.core.windows.net/runs"
    os.environ["AZURE_STORAGE_CONNECTION_STRING"] = "AccountName=another;AccountKey=a2V5"
    with pytest.raises(UsageError, match="is for another"):
        address()


def test_a_pasted_azure_url_reaches_a_public_container(azure_bucket, azure_container):
    put(azure_bucket.open(), "key", b"data")
    url = azure_bucket.url.replace("az://", "https://testaccount.blob.core.windows.net/")
    assert read(replace(azure_bucket, url=url).open(), "key") == b"data"
    azure_container.set_container_access_policy({}, public_access="container")
    wrong = azure_bucket.env["AZURE_STORAGE_CONNECTION_STRING"].replace("AccountKey=", "AccountKey=AAAA")
    for settings in (wrong, ""):
        public = replace(azure_bucket, url=url, env=azure_bucket.env | {"AZURE_STORAGE_CONNECTION_STRING": settings})
        assert read(public.open(no_sign_request=True), "key") == b"data"


@pytest.mark.quick
def test_durations_are_taken_in_words():
    typed = {"1min": 60, "2 hours": 7200, "1h 30m": 5400, "1.5 Days": 129600, "1 hour, 5 mins and 2 secs": 3902}
    typed |= {"500 msec": 0.5, "1e3": 1000, "1 week": 604800, "5ms": 0.005}
    assert {text: seconds(text) for text in typed} == typed
    for text in ("1,5h", "1 30s", "5m s", "hour", "2 fortnights", "1h30", "and", ""):
        with pytest.raises(ValueError, match="duration"):
            seconds(text)
