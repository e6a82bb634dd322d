"""Settings from flags, the environment and a file, and what a wrong one is told."""

import os

import pytest

from ckptsync.errors import UsageError
from ckptsync.settings import Settings
from ckptsync.settings.loading import checked, load_settings
from ckptsync.settings.values import Address

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def _no_variables(monkeypatch):
    monkeypatch.delenv("CKPTSYNC_NICE")


@pytest.fixture
def file(tmp_path):
    def write(text):
        (tmp_path / "ckptsync.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return str(tmp_path / "ckptsync.toml")

    return write


def test_a_flag_beats_the_environment_which_beats_the_file(file):
    os.environ.update(CKPTSYNC_CONFIG=file("settle = 1\npoll = 1\ndrain-timeout = 1"), CKPTSYNC_POLL="2")
    os.environ.update(CKPTSYNC_DRAIN_TIMEOUT="2", CKPTSYNC_SETTLE="")
    assert load_settings({"drain_timeout": "3", "poll": None}) == checked(settle=1, poll=2, drain_timeout=3)


def test_variables_that_kubernetes_sets_for_a_service_are_passed_over():
    os.environ.update(CKPTSYNC_PORT="tcp://10.0.0.1:9753", CKPTSYNC_SERVICE_HOST="10.0.0.1")
    assert load_settings({}) == Settings()


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        *(("settle", text, 30) for text in ("30", "30s", " 30 s", "0.5m", "30000ms")),
        ("drain_timeout", "1h30m", 5400),
        *(("bwlimit", text, 500 << 20) for text in ("500M", "500Mi", "500MiB", "500m", "500M/s")),
        ("bwlimit", "500MB", 500_000_000),
        ("pin_budget", "1.5GiB", 3 << 29),
        ("pin_budget", "0", 0),
        ("exclude", "*.png, samples/", ("*.png", "samples/")),
        ("resume", "true", True),
        ("log_format", "JSON", "json"),
        ("kms_key", "alias/runs\n", "alias/runs"),
        ("metrics", "9090", Address("127.0.0.1", 9090)),
        ("metrics", ":9090", Address("", 9090)),
        ("metrics", "[::1]:9090", Address("::1", 9090)),
    ],
)
def test_values_are_read_as_people_type_them(name, text, value):
    os.environ[f"CKPTSYNC_{name.upper()}"] = text
    assert getattr(load_settings({}), name) == value


@pytest.mark.parametrize(
    ("name", "text", "way_on"),
    [
        *(("settle", text, "such as 30, 30s or 5m") for text in ("soon", "nan", "5m30", "1,5s")),
        ("settle", "-1", "at least 0"),
        ("settle", "1e999", "input should be"),
        ("poll", "0", "at least 0.01"),
        *(("bwlimit", text, "such as 500M") for text in ("fast", "-5M", "1,5G")),
        ("bwlimit", "100Mb/s", "may mean bits"),
        ("workers", "0", "at least 1"),
        ("log_format", "xml", "'text' or 'json'"),
        *((name, text, "one word") for name in ("kms_key", "storage_class") for text in ("a secret", "clé")),
        ("metrics", "host:70000", "HOST:PORT"),
        ("endpoint_url", "https://me:secret@host", "no user name"),
    ],
)
def test_a_wrong_value_is_named_where_it_was_given_and_not_echoed(file, name, text, way_on):
    def refusal(flags):
        with pytest.raises(UsageError, match=way_on) as error:
            load_settings(flags)
        assert "secret" not in str(error.value)
        return str(error.value)

    flag, path = name.replace("_", "-"), file(f'{name} = "{text}"')
    assert refusal({name: text}).startswith(f"--{flag}: ")
    assert refusal({"config": path}).startswith(f"{flag} in {path}: ")
    os.environ[f"CKPTSYNC_{name.upper()}"] = text
    assert refusal({}).startswith(f"CKPTSYNC_{name.upper()}: ")


def test_a_file_from_windows_is_read_and_one_pattern_in_it_may_hold_a_comma(file):
    path = file(b'\xef\xbb\xbfexclude = "a,b"\r\nmarker = ["DONE", "OK"]\r\npin_budget = 1024\r\n')
    assert load_settings({"config": path}) == checked(exclude=["a,b"], marker=["DONE", "OK"], pin_budget=1024)


@pytest.mark.parametrize(
    ("text", "way_on"),
    [
        ("drain-timout = 5", "did you mean drain-timeout"),
        ("[ckptsync]\nsettle = 5", r"outside any \[table\]"),
        ("settle = 5s", "line 1"),
        ("keep-last = 1\nkeep_last = 2", "twice"),
        ("keep-last = true", "it takes a number"),
        ("settle = true", "duration"),
        ("settle = 5".encode("utf-16"), "save it as UTF-8"),
        ("a = " + "[" * 5000, "cannot read the settings"),
        ("#" * (2 << 20), "over 1 MiB"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_wrong_file_is_told_what_is_wrong(file, text, way_on):
    with pytest.raises(UsageError, match=way_on):
        load_settings({"config": file(text)})


def test_a_file_that_is_not_there_is_an_error(tmp_path):
    with pytest.raises(UsageError, match="No such file"):
        load_settings({"config": tmp_path / "absent.toml"})


def test_all_three_reach_a_command(cli, file, tmp_path):
    (tmp_path / "run").mkdir()
    for name in ("a", "b", "c"):
        (tmp_path / "run" / name).touch()
    config = file(f'dest = "{tmp_path}/from-file"\nexclude = ["a"]\nstate-dir = "{tmp_path}/state"')
    cli = cli.with_env(CKPTSYNC_DEST=str(tmp_path / "from-env"), CKPTSYNC_EXCLUDE="b")
    cli.run("sync", tmp_path / "run", "--config", config, "--exclude", "c")
    assert sorted(os.listdir(tmp_path / "from-env")) == [".ckptsync", "a", "b"]
    assert os.listdir(tmp_path / "state")
