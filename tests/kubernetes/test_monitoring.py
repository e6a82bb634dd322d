"""The alerts and the dashboard, in promtool and in a real Prometheus that scrapes a real daemon."""

import json
import math
import re
import sys
import time

import yaml

from tests.kubernetes import prometheus as server
from tests.kubernetes.tools import DEPLOY, only, program, render, run
from tests.support.servers import wait_until

ALERTS = (DEPLOY / "prometheus/alerts.yml").read_text()
DASHBOARD = (DEPLOY / "grafana/dashboard.json").read_text()
RULES = yaml.safe_load(ALERTS)["groups"][0]["rules"]


def chart_rules(overrides):
    values = {"job": {"enabled": False}, "prometheusRule": {"enabled": True, "overrides": overrides}}
    return only(render(values), "PrometheusRule")["spec"]


def panel_queries(namespace, run):
    for panel in json.loads(DASHBOARD)["panels"]:
        for target in panel.get("targets", []):
            query = target["expr"].replace("$__rate_interval", "1m").replace("$namespace", namespace)
            yield panel["title"], query.replace("$run", run)


def until(condition, what):
    wait_until(lambda: time.sleep(0.3) or condition(), what, timeout=120)


def test_every_alert_passes_a_promtool_test_and_is_in_the_manual():
    tests = DEPLOY / "prometheus/alerts_test.yml"
    run(program("promtool"), "test", "rules", tests)

    for rule in RULES:
        assert f'alertname="{rule["alert"]}"' in tests.read_text()
        assert rule["alert"] in (DEPLOY.parent / "docs/monitoring.md").read_text()


def test_the_chart_ships_the_same_rules_and_dashboard_and_can_override_a_rule():
    assert chart_rules({}) == yaml.safe_load(ALERTS)
    configmap = only(render({"job": {"enabled": False}, "dashboard": {"enabled": True}}), "ConfigMap")
    assert configmap["data"] == {"ckptsync.json": DASHBOARD}

    overrides = {
        "CkptsyncLagging": {"above": 1000000, "for": "9m", "severity": "page"},
        "CkptsyncDown": {"enabled": False},
    }
    lagging, *rest = chart_rules(overrides)["groups"][0]["rules"]
    assert lagging == RULES[0] | {"expr": "ckptsync_lag_seconds > 1000000", "for": "9m", "labels": {"severity": "page"}}
    assert rest == [rule for rule in RULES[1:] if rule["alert"] != "CkptsyncDown"]


def test_every_panel_has_data_and_the_alerts_follow_an_outage(cli, s3_bucket, minio, tmp_path):
    ckptsync, run_dir = cli.on(s3_bucket), tmp_path / "run"

    def train(steps, directory=run_dir):
        run(sys.executable, "-m", "ckptsync.toy", directory, f"--steps={steps}", "--step-seconds=0")

    train(5, tmp_path / "earlier")
    ckptsync.sync(tmp_path / "earlier")
    watcher = ckptsync.watch(run_dir, "--resume", "--metrics=127.0.0.1:0")
    (tmp_path / "new").mkdir()
    never_saved = cli.start("watch", tmp_path / "new", tmp_path / "stored", "--metrics=127.0.0.1:0")
    at_once = {"for": "0s"}
    rules = chart_rules(
        {
            "CkptsyncLagging": at_once | {"above": 3},
            "CkptsyncStoreErrors": at_once | {"above": 0},
            "CkptsyncDown": at_once,
        }
    )
    (tmp_path / "alerts.yml").write_text(yaml.safe_dump(rules))
    config = yaml.safe_load((DEPLOY / "compose/prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["scrape_configs"][0]["static_configs"] = [
        {"targets": [f"127.0.0.1:{daemon.wait_for('serving')['port']}"], "labels": {"run": name}}
        for name, daemon in {"toy": watcher, "new": never_saved}.items()
    ]

    with server.serving(tmp_path, config) as prometheus:

        def panel(title, run="toy"):
            return prometheus.query(dict(panel_queries(".*", run))[title])

        def empty_panels(run):
            answers = ((title, prometheus.query(query)) for title, query in panel_queries(".*", run))
            return {title for title, values in answers if all(map(math.isnan, values))}

        until(lambda: panel("Time since the last commit", "new") and panel("Lag"), "the first scrapes")
        train(10)
        until(lambda: panel("Commits in the last hour") > [0], "a commit")
        assert empty_panels(".*") == empty_panels("toy") == set()
        assert len(panel("Lag", ".*")) == 2
        assert empty_panels("another") == dict(panel_queries("", "")).keys()
        run(program("promtool"), "check", "metrics", stdin=watcher.get("/metrics")[1])
        assert set(re.findall(r"ckptsync_\w+", ALERTS + DASHBOARD)) <= set(prometheus.ask("label/__name__/values"))
        until(lambda: panel("Oldest change not stored") == [0] and not prometheus.firing(), "all to be stored")

        minio.stop()
        try:
            train(30)
            until(lambda: {"CkptsyncLagging", "CkptsyncStoreErrors"} <= prometheus.firing().keys(), "the alerts")
            assert re.fullmatch(
                r"toy: a change has waited .*s to be stored", prometheus.firing()["CkptsyncLagging"]["summary"]
            )
            until(lambda: panel("Steps saved, not stored") == [20], "the steps at risk")
            assert watcher.get("/healthz")[0] == watcher.get("/readyz")[0] == 200
        finally:
            minio.start()
        until(lambda: panel("Steps saved, not stored") == [0], "the last checkpoint")
        until(lambda: "CkptsyncLagging" not in prometheus.firing(), "the alert to clear")

        watcher.kill()
        until(
            lambda: "CkptsyncDown" in prometheus.firing() and panel("Sidecars down") == [1], "the loss of the sidecar"
        )


def test_discovery_finds_a_running_sidecar_and_labels_it_as_the_rules_expect(cluster, namespace, tmp_path):
    """The addresses lead nowhere, in the cluster's own network namespace: only the list of targets is read."""
    namespace.install({"destination": "s3://bucket/run", "nodes": 2})
    running, restoring = namespace.pods(2)
    namespace.report(running, {"phase": "Running", "podIP": "127.0.0.2"})
    namespace.report(restoring, {"podIP": "127.0.0.3"})
    config = yaml.safe_load((DEPLOY / "prometheus/scrape-kubernetes.yml").read_text())
    (discovery,) = config["scrape_configs"][0]["kubernetes_sd_configs"]
    discovery |= {"kubeconfig_file": str(cluster.kubeconfig), "namespaces": {"names": [namespace.name]}}
    prometheus = cluster.serve("prometheus", *server.arguments(tmp_path, config, "127.0.0.1:9090"))

    def targets():
        time.sleep(1)
        return json.loads(cluster.run("curl", "--fail", "http://127.0.0.1:9090/api/v1/targets").stdout)["data"][
            "activeTargets"
        ]

    (target,) = cluster.eventually(targets, "a target")
    prometheus.stop()

    pod = running["metadata"]["name"]
    assert target["labels"] == {
        "job": "ckptsync",
        "instance": "127.0.0.2:9753",
        "namespace": namespace.name,
        "pod": pod,
        "run": "train",
    }
    monitor = only(render({"destination": "s3://bucket/run", "podMonitor": {"enabled": True}}), "PodMonitor")["spec"]
    assert monitor["selector"]["matchLabels"].items() <= running["metadata"]["labels"].items()
    (endpoint,) = monitor["podMetricsEndpoints"]
    assert endpoint["port"] == target["discoveredLabels"]["__meta_kubernetes_pod_container_port_name"]
    assert {name for each in endpoint["relabelings"] for name in each.get("sourceLabels", [])} <= target[
        "discoveredLabels"
    ].keys()
