"""Runs to manage."""

import time
from dataclasses import replace

import ckptsync
from tests.support import layouts
from tests.support.cli import tree
from tests.support.files import torch_zip

LARGE = 17 << 20


def numbered(root, step):
    yield from layouts.torch_save(root / f"step_{step}.pt", step)


def save_in_parts(rig, *steps):
    """Each save is two checkpoints and a state file."""
    for step in steps:
        time.sleep(0.3)  # Saves are told apart by the pause between them.
        for part in ("actor", "critic"):
            layouts.finish(layouts.plain_directory(rig.run / part, step, seed=part))
        (rig.run / "progress.json").write_text(f'{{"step": {step}}}')
        with (rig.run / "train.log").open("a") as log:
            log.write(f"step {step}\n")
        rig.sync()


def save_large(rig, step, name="step_{}.pt"):
    (rig.run / name.format(step)).write_bytes(torch_zip(step, size=LARGE))
    rig.sync()


def restored(url, scratch, step=None, **options):
    place = scratch / f"restored-{time.monotonic_ns()}"
    with ckptsync.Destination(url) as dest:
        dest.restore(place, None if step is None else dest.get(step), **options)
    return tree(place)


def mirror(store):
    """What another tool finds, by key."""
    keys = (item for item in store.list("") if not item.key.startswith(".ckptsync/"))
    return {item.key: store.get(item.key, 0, item.size + 1)[0] for item in keys}


def beside(bucket, name):
    return replace(bucket, url=f"{bucket.url}-{name}")


def address(url):
    return f"ckptsync://{url.replace('://', '/') if '://' in url else f'file{url}'}"
