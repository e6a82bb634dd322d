"""One invented trainer through its deaths and resumes. What it then reads must be as it once really was."""

import asyncio
import random
from dataclasses import dataclass

from ckptsync.errors import NoCheckpoint
from tests.invented.operations import Pause, Write
from tests.invented.rig import Rig
from tests.invented.trainer import Trainer
from tests.simulation.disk import RUN
from tests.simulation.loop import require

# How long after a save the watcher may take to be sure of it, and to store it.
_SURE_AFTER = 25.0
# A save that ends as the machine dies was never seen.
_SEEN_AFTER = 6.0


@dataclass
class Saved:
    life: int
    ended_at: float


class Story:
    PROMISED = "after two saves"

    def __init__(self, seed, echo=None):
        self.rng = rng = random.Random(seed)
        self.trainer = Trainer.invent(rng)
        settings = {"keep_last": rng.choice([1, 2])} if rng.random() < 0.3 else {}
        has_events = rng.random() < 0.8 or not self._is_steady()
        settings |= {"poll": 60.0, "loose_interval": 20.0} if has_events else {}  # They would only cost time.
        self.rig = Rig(seed, under=rng.choice(["watch", "run"]), echo=echo, **settings)
        self.rig.sim.event_delay = 0.05 if has_events else None
        self.rig.sim.slowness = rng.choice([1, 1, 30])
        self.saved = {}
        """By step, the saves that have ended and were not left behind."""
        self.seen = 0
        """How many saves have ended."""
        self.cases = []
        """That of each resume."""
        self._step = self._life = self._least = 0
        self._may_roll_back = "keep_last" not in settings

    @property
    def case(self):
        if self.seen < 2:
            return f"before two saves, under {self.rig.under}"
        return self.PROMISED if self._is_steady() else "after two saves, made faster than --settle"

    def run(self):
        sim = self.rig.sim
        sim.trace(
            self.rig.under, sim.settings, f"events after {sim.event_delay} s", f"link {sim.slowness}", self.trainer
        )
        self.rig.run(self._tell)

    async def _tell(self, rig):
        await rig.start()
        for self._life in range(2):
            await rig.play([Write("config.yaml", b"lr: 0.1\n")])
            count = self.rng.choice([0, 1, 2, 2, 2, 3, 3, 5] if self._life == 0 else [0, 1, 2])
            for _ in range(count):
                await self._save()
            await self._die()
            await self._resume()

    async def _save(self, dies_after=None):
        trainer, rig, step = self.trainer, self.rig, self._step + self.trainer.stride
        await rig.play(trainer.train(step, self.rng))
        if await rig.play([*trainer.rotate(step, before=True), *trainer.save(step, self._life)], dies_after=dies_after):
            self.saved[step], self._step = Saved(self._life, rig.sim.clock.now), step
            await rig.play(trainer.after_save(step, self._life))

    async def _die(self):
        rig, rng = self.rig, self.rng
        if rng.random() < 0.75:
            writes = [each for each in self.trainer.save(1, 0) if not isinstance(each, Pause)]
            await self._save(dies_after=rng.randint(1, 3 * len(writes)))
        else:
            await asyncio.sleep(self.trainer.interval * rng.random() ** 2)
        now, is_machine_lost = rig.sim.clock.now, rng.random() < 0.5
        sure = [step for step, saved in self.saved.items() if saved.ended_at + _SURE_AFTER < now]
        self._least = max([self._least, *sure]) if self._is_steady() else self._least
        self.seen = max(self.seen, sum(saved.ended_at + _SEEN_AFTER < now for saved in self.saved.values()))
        rig.sim.trace("trainer", "dies", "with its machine" * is_machine_lost)
        await (rig.lose_machine() if is_machine_lost else rig.kill_trainer())

    def _is_steady(self):
        """Whether each save is on disk for long enough to be sure of it."""
        return self.trainer.interval > _SURE_AFTER

    async def _resume(self):
        rig, rng, trainer = self.rig, self.rng, self.trainer
        rig.sim.trace("stored", *(f"\n    {_shown(entry)}" for entry in rig.stored()))
        rig.sim.trace("habits", *(f"\n    {habit['roles']}" for habit in rig.pointer()["habits"]))
        is_kept, back = rng.random() < 0.4, None
        steps = {entry["step"] for entry in rig.stored()} & {step for step in self.saved if step <= self._least}
        if self._may_roll_back and steps and rng.random() < 0.4:
            back = rng.choice(sorted(steps))
        # What the trainer would have gone on from without ckptsync.
        usable = (
            is_kept
            and back is None
            and self.saved
            and not trainer.fault_in(rig, self._step, self.saved[self._step].life)
        )
        try:
            printed = await rig.start(keeps_disk=is_kept, step=back)
        except NoCheckpoint:
            require(back is not None, "the resume fails")
            back, printed = None, await rig.start(keeps_disk=is_kept)
        rig.sim.trace(
            "resumed on", "the same disk" if is_kept else "an empty disk", f"rolled back to {back}" * bool(back)
        )
        self.cases.append(self.case)
        fault = self._fault(printed, back, self._step if usable else self._least)
        require(not fault, fault)
        # What the trainer has shown that it wants back.
        best = trainer.best_until(self._step) if trainer.keeps_best and self._step and self._is_steady() else None
        if (
            best
            and best < self._step - trainer.stride * (trainer.keeps + 1)
            and self.saved[best].life == self._life
            and best == trainer.best_until(self._step + trainer.stride)
        ):
            paths = [path.removeprefix(f"{RUN}/") for path in rig.volume.inodes]
            lost = [each.name for each in trainer.members if each.is_numbered and best not in each.steps_in(paths)]
            require(not lost, f"kept: {lost} of step {best}, which the trainer had kept, is missing")

    def _fault(self, printed, back, least):
        rig, trainer = self.rig, self.trainer
        faults = {step: trainer.fault_in(rig, step, saved.life) for step, saved in self.saved.items()}
        step = next((step for step, fault in faults.items() if not fault), 0)
        if not step and (printed or trainer.has_begun(rig)):
            return f"mixed: the resume gives {printed}, and {list(faults.items())[-3:]}"
        if back is not None and step != back:
            return f"rollback: to step {back}, gives step {step}"
        if back is None and step < least:
            return f"behind: the resume gives step {step}, and the trainer had saved step {least}"
        own = {
            path.format(step) for member in trainer.members for path in (member.name, *(f.name for f in member.files))
        }
        if step and printed not in own and not any(path.startswith(f"{printed}/") for path in own):
            return f"printed: {printed}, though the directory holds step {step}"
        self.saved = {each: saved for each, saved in self.saved.items() if each <= step}
        self._step, self._least = step, min(self._least, step)
        self.seen = self.seen if step else 0
        return ""


def _shown(entry):
    point = entry["point"] and {**entry["point"], "files": [file["path"] for file in entry["point"]["files"]]}
    return " ".join(
        map(str, [entry["path"], *(flag for flag in ("held", "abandoned", "lead") if entry[flag]), point or ""])
    )
