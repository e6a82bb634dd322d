"""A trainer invented from a seed: what it saves, under which names, in what order, and what it reads to go on."""

import hashlib
import json
import re
from dataclasses import dataclass, field

from tests.invented.operations import Append, Delete, Link, Pause, Rename, Write
from tests.support.files import safetensors, torch_zip

_REAL_STEMS = [
    "model",
    "weights",
    "ckpt",
    "checkpoint",
    "state",
    "ema",
    "actor",
    "critic",
    "policy",
    "net",
    "agent",
    "snapshot",
    "trainer",
]
_STATE_STEMS = ["optimizer", "optim", "scheduler", "rng", "sampler"]
_FOLDERS = ["checkpoints", "ckpts", "models", "saved", "weights", "out"]
_LABELS = ("_{}", "-{}", "_{:06d}", "_step{}", "-step-{:08d}", "_iter_{}", "_epoch{}", ".{}")
_WEIGHTS_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors")
_OTHER_SUFFIXES = (".bin", ".dat", ".msgpack", ".state")


def _word(rng):
    return "".join(rng.choice("bdfgklmnprvz") + rng.choice("aeiou") for _ in range(rng.randint(2, 3))) + "x"


@dataclass
class File:
    """`name` has a `{}` for the step, unless the file is written over."""

    name: str
    form: str
    size: int = 0
    names: str = ""
    """For a tracker: the checkpoint that it names."""

    def data(self, step, life):
        seed = (self.name, step, life)
        match self.form:
            case "torch":
                return torch_zip(seed, self.size)
            case "safetensors":
                return safetensors(seed, self.size)
            case "json":
                return json.dumps({"at": step, "try": life}).encode()
            case "number":
                return str(step).encode()
            case "name":
                return self.names.format(step).encode()
            case "empty":
                return b""
        return b"w:" + hashlib.shake_128(repr(seed).encode()).digest(self.size)


@dataclass
class Member:
    """A file, a link, or a directory of files."""

    name: str
    files: list
    is_renamed: bool = False
    is_deleted_first: bool = False
    pause: float = 0.0
    """After it."""
    inner_pause: float = 0.0
    target: str = ""
    """Of a link."""
    is_small: bool = False

    @property
    def is_numbered(self):
        return "{" in self.name

    def write(self, step, life):
        path = self.name.format(step)
        if self.target:
            yield Link(path, self.target.format(step))
            return
        is_directory = self.files[0].name != self.name
        temporary = path + (("-tmp" if self.is_numbered else ".tmp") if is_directory else ".tmp") * self.is_renamed
        if self.is_deleted_first or (is_directory and self.is_renamed and not self.is_numbered):
            yield Delete(path)
        for position, file in enumerate(self.files):
            yield Pause(self.inner_pause if position else 0.0)
            yield Write(temporary + file.name.format(step)[len(path) :], file.data(step, life), self.is_small)
        if self.is_renamed:
            yield Rename(temporary, path)

    def steps_in(self, paths):
        """Those for which something of it is on disk."""
        before, _, after = re.split(r"(\{.*?\})", self.name, maxsplit=1)
        pattern = re.compile(f"{re.escape(before)}([0-9]+){re.escape(after)}")
        return {int(match[1]) for path in paths if (match := pattern.fullmatch(path))}


@dataclass
class Trainer:
    members: list
    stride: int
    interval: float
    keeps: int | None = None
    deletes_first: bool = False
    keeps_best: bool = False
    """It spares the numbered checkpoints of its best step."""
    export: File | None = None
    logs: bool = False
    chatters: bool = False
    scores: dict = field(default_factory=dict)

    @classmethod
    def invent(cls, rng):
        pauses = rng.choice([(0.0,), (0.0, 0.3), (0.0, 0.3, 3.0), (0.0, 3.0, 15.0)])
        taken = set()
        members = [_checkpoint(rng, pauses, taken, is_main=True)]
        members += [_checkpoint(rng, pauses, taken) for _ in range(rng.choice([0, 0, 1, 1, 2]))]
        main = members[0]
        rng.shuffle(members)
        for _ in range(rng.choice([0, 1, 1, 2])):
            members.insert(rng.randint(0, len(members)), _small_file(rng, pauses, taken))
        if main.is_numbered and rng.random() < 0.4:
            members.append(_tracker(rng, main))
        longest = max(max(member.pause, member.inner_pause) for member in members)
        trainer = cls(members, rng.choice([1, 10, 250]), max(rng.choice([4.0, 40.0, 40.0]), 5 * longest))
        trainer.interval = 40.0 if 4.0 < trainer.interval < 40.0 else trainer.interval
        trainer.keeps, trainer.deletes_first = rng.choice([None, 1, 2, 3]), rng.random() < 0.2
        trainer.keeps_best = bool(trainer.keeps) and rng.random() < 0.3
        trainer.export = File("best_model.pt", "torch", 256) if rng.random() < 0.2 else None
        trainer.logs, trainer.chatters = rng.random() < 0.5, rng.random() < 0.2
        trainer.scores = {count * trainer.stride: rng.random() for count in range(64)}
        return trainer

    def best_until(self, step):
        return max(range(self.stride, step + 1, self.stride), key=self.scores.get)

    def train(self, step, rng):
        for part in range(4):
            yield Pause(self.interval * rng.uniform(0.2, 0.3))
            if self.logs and part == 1:
                yield Append("train.log", f"before step {step}\n".encode())
            if self.chatters:
                yield Write("progress.json", json.dumps([step, part]).encode())

    def rotate(self, step, *, before):
        if not self.keeps or before != self.deletes_first:
            return
        best = self.best_until(max(self.stride, step - self.stride * before)) if self.keeps_best else None
        for old in range(self.stride, step - self.stride * self.keeps + 1, self.stride):
            for member in self.members if old != best else ():
                if member.is_numbered:
                    yield Delete(member.name.format(old))

    def save(self, step, life):
        for member in self.members:
            yield from member.write(step, life)
            yield Pause(0.0 if member is self.members[-1] else member.pause)

    def after_save(self, step, life):
        if self.export and self.best_until(step) == step:
            yield Write(self.export.name, self.export.data(step, life))
        yield from self.rotate(step, before=False)

    def fault_in(self, rig, step, life):
        """What is not as it was when the trainer had saved this step; empty if nothing."""
        files, links = rig.files(), rig.links()
        paths = [path.removeprefix("/scratch/run/") for path in rig.volume.inodes]
        for member in self.members:
            if member.target and links.get(member.name) != member.target.format(step):
                return f"{member.name} leads to {links.get(member.name)}"
            if member.is_numbered and (highest := max(member.steps_in(paths), default=None)) != step:
                return f"the highest {member.name} is {highest}"
            for file in member.files:
                if files.get(path := file.name.format(step)) != file.data(step, life):
                    return f"{path} is {'of another save' if path in files else 'missing'}"
        return ""

    def has_begun(self, rig):
        paths = [path.removeprefix("/scratch/run/") for path in rig.volume.inodes]
        large = (member for member in self.members if not member.is_small)
        return any(member.steps_in(paths) if member.is_numbered else member.name in paths for member in large)


def _name(rng, taken, real):
    while (stem := rng.choice(real) if rng.random() < 0.5 else _word(rng)) in taken:
        pass
    taken.add(stem)
    return stem


def _folder(rng):
    return rng.choice(["", "", f"{rng.choice(_FOLDERS)}/", f"{_word(rng)}/", f"{_word(rng)}/{rng.choice(_FOLDERS)}/"])


def _data_file(rng, stem, *, is_weights):
    suffix = rng.choice(_WEIGHTS_SUFFIXES if is_weights or rng.random() < 0.6 else _OTHER_SUFFIXES)
    form = "safetensors" if suffix == ".safetensors" else "torch" if suffix in _WEIGHTS_SUFFIXES else "opaque"
    return File(stem + suffix, form, rng.randint(760, 2400))


def _checkpoint(rng, pauses, taken, *, is_main=False):
    is_state = not is_main and rng.random() < 0.4
    stem = _folder(rng) + _name(rng, taken, _STATE_STEMS if is_state else _REAL_STEMS)
    stem += rng.choice(_LABELS) if rng.random() < 0.65 else ""
    options = {"is_renamed": rng.random() < 0.3, "pause": rng.choice(pauses)}
    options["is_deleted_first"] = rng.random() < 0.1
    if rng.random() < 0.55:
        file = _data_file(rng, stem, is_weights=is_main)
        return Member(file.name, [file], **options)
    inside = set()
    files = [_data_file(rng, f"{stem}/{_name(rng, inside, ['model', 'weights'])}", is_weights=True)]
    files += [
        _data_file(rng, f"{stem}/{_name(rng, inside, _STATE_STEMS)}", is_weights=False)
        for _ in range(rng.randint(0, 2))
    ]
    files += [File(f"{stem}/{_word(rng)}.json", "json")] * (rng.random() < 0.3)
    rng.shuffle(files)
    files += [File(f"{stem}/{rng.choice(['DONE', '.complete', _word(rng)])}", "empty")] * (rng.random() < 0.3)
    return Member(stem, files, inner_pause=rng.choice(pauses), **options)


def _small_file(rng, pauses, taken):
    stem = _folder(rng) + _name(rng, taken, ["meta", "train_state", "status", "counters"])
    stem += rng.choice(_LABELS) if rng.random() < 0.25 else ""
    suffix, form = rng.choice(
        [(".json", "json"), (".txt", "number"), (".yaml", "json"), (".dat", "opaque"), ("", "number")]
    )
    file = File(stem + suffix, form, 40)
    return Member(file.name, [file], is_renamed=rng.random() < 0.3, pause=rng.choice(pauses), is_small=True)


def _tracker(rng, main):
    folder, slash, name = main.name.rpartition("/")
    path = (
        folder + slash + rng.choice(["latest", "last_checkpoint", "latest_step.txt", _word(rng), f"{_word(rng)}.txt"])
    )
    if "." not in path and rng.random() < 0.3:
        return Member(path, [], target=name, is_small=True)
    return Member(path, [File(path, rng.choice(["number", "name"]), names=name)], is_small=True)
