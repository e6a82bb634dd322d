"""The programs that `scripts/install-kubernetes-tools` provides, and the chart as Helm renders it."""

import json
import os
import shutil
import subprocess

import yaml

from tests.support.servers import REPO, missing

CHART = REPO / "helm/ckptsync"
DEPLOY = REPO / "deploy"


def program(name):
    places = [
        REPO / ".tools/kubernetes/bin",
        REPO / ".tools/prometheus/bin",
        REPO / ".tools/minio/bin",
        os.environ["PATH"],
        "/usr/sbin",
    ]
    return shutil.which(name, path=os.pathsep.join(map(str, places))) or missing(name)


class Refused(AssertionError):
    """A program exited with an error; the text is what it printed."""


def run(*command, stdin="", **options):
    done = subprocess.run(list(map(str, command)), input=stdin, capture_output=True, text=True, **options)
    if done.returncode:
        raise Refused(done.stdout + done.stderr)
    return done


def documents(text):
    return [each for each in yaml.safe_load_all(text) if each]


def render(values, chart=CHART):
    return documents(run(program("helm"), "template", "train", chart, "--values=-", stdin=json.dumps(values)).stdout)


def manifest_job(name):
    """The Job of a plain manifest, or the one that the JobSet controller would make of it."""
    found = documents((DEPLOY / "kubernetes" / name).read_text())[0]
    if found["kind"] == "Job":
        return found
    is_runtime = found["kind"] == "TrainingRuntime"
    (replicated,) = (found["spec"]["template"] if is_runtime else found)["spec"]["replicatedJobs"]
    spec = replicated["template"]["spec"]
    if is_runtime:
        nodes = found["spec"]["mlPolicy"]["numNodes"]
        spec |= {"completionMode": "Indexed", "completions": nodes, "parallelism": nodes}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": found["metadata"], "spec": spec}


def only(objects, kind):
    (found,) = (each for each in objects if each["kind"] == kind)
    return found


def container(pod, name):
    (found,) = (
        each for each in pod["spec"].get("initContainers", []) + pod["spec"]["containers"] if each["name"] == name
    )
    return found


def env_of(container):
    """Each variable's value, or where that comes from."""
    variables = container.get("env", [])
    assert len({each["name"] for each in variables}) == len(variables)
    return {each["name"]: each.get("valueFrom", each.get("value", "")) for each in variables}


def mounts_of(container):
    return {each["mountPath"]: each["name"] for each in container.get("volumeMounts", [])}
