"""One chunk's way from its first step to its final scores. It can be saved and resumed between any two segments."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxrl.core.batches import Batch
from jaxrl.core.protocols import emptied
from jaxrl.engine import chunks, loop
from jaxrl.engine.job import Job
from jaxrl.engine.results import Arrays, blank, flattened, restored, section


class Training:
    def __init__(self, job: Job, chunk: range, device: Any, saved: Arrays | None) -> None:
        self.job, self.chunk, self.device, self.budget = job, chunk, device, job.run_options.budget
        # The last chunk repeats a run rather than compile for another width.
        configs, seeds = np.divmod(np.minimum(np.arange(job.width) + chunk.start, chunk.stop - 1), len(job.seeds))
        pairs, (words, self.evaluation_words) = job.batch.take(configs), chunks.run_words(job.seeds[seeds])
        reference: Any = jax.tree.map(lambda array: array[configs], job.reference())
        self.reference = jax.device_put(reference)
        self.judge = reference and job.judge(pairs)
        self.optimum = reference and reference.optimum
        quota = np.zeros(job.width, np.int32) if self.budget.unit == "episode" else None
        self.setups = jax.device_put(chunks.setups_of(pairs, words, quota), device)
        self.curves = section(saved or {}, "curves")
        if saved is None:
            self.carry, self.reported, self.diverged_at = chunks.start(self.setups), 0, np.full(job.width, -1)
        else:
            leaves = section(saved, "carry").values()
            self.carry = jax.device_put(restored(chunks.start.eval_shape(self.setups), leaves), device)
            self.reported, self.diverged_at = int(saved["reported"]), saved["diverged_at"]
        self.returns = np.full(job.width, np.nan)
        self.finished = False

    @property
    def _updates(self) -> np.ndarray:
        low, high = jax.device_get(self.carry.clock)
        return (high.astype(np.int64) << 32) + low

    @property
    def _steps(self) -> np.ndarray:
        return self._updates * loop.steps_per_update(self.job.agent)

    @property
    def share_done(self) -> float:
        if self.budget.unit == "episode" or self.finished:
            return self.reported / self.budget.reports
        return float(self._steps[0] / self.budget.total)

    def checkpoint(self) -> Arrays:
        curves = {f"curves/{name}": values for name, values in self.curves.items()}
        return (
            curves
            | flattened(self.carry, "carry")
            | {"reported": np.array(self.reported), "diverged_at": self.diverged_at}
        )

    def results(self) -> Arrays:
        """So far, if it has not finished."""
        backend, learned = self.job.trainer(self.device).backend, self.carry.learned
        finals = {"return": self.returns, "steps": self._steps, "diverged_at": self.diverged_at}
        finals["finished"] = np.full(self.job.width, self.finished)
        arrays = {
            f"{kind}/{name}": each
            for kind, some in (("curves", self.curves), ("finals", finals))
            for name, each in some.items()
        }
        arrays |= flattened(learned if self.job.run_options.keep_buffers else emptied(learned), "learned")
        return {name: array[: len(self.chunk)] for name, array in arrays.items()} | {
            "backend": np.array([backend.name, backend.reason])
        }

    def rehearse(self) -> None:
        """Compile what follows the training. This object is of no use afterwards."""
        if self.job.loss_at_every_report or self.judge is None:
            self._report()
        if not self.job.has_exact_return:
            chunks.start(self._followers())

    def finish(self, between_segments: Callable[[], None]) -> None:
        """`between_segments` may raise, to stop the work."""
        trainer, per_update = self.job.trainer(self.device), loop.steps_per_update(self.job.agent)
        for mark in self.budget.marks[self.reported :]:
            if self.budget.unit == "step":
                remaining = int(mark // per_update - self._updates[0])
                while remaining:
                    self.carry, done = trainer.run(self.setups, self.carry, remaining)
                    remaining -= done
                    between_segments()
            else:
                ended = self.curves["episodes"].sum(axis=1) if self.curves else np.zeros(self.job.width)
                quota = jax.device_put((mark - ended).astype(np.int32), self.device)
                self.setups = Batch(self.setups.tree._replace(quota=quota), self.setups.stacked)
                for carry in trainer.until_quota(self.setups, self.carry):
                    self.carry = carry
                    between_segments()
            self._report()
        self._score(between_segments)

    def _report(self) -> None:
        is_last = self.reported == self.budget.reports - 1
        scored = self.job.loss_at_every_report or (self.judge is not None and is_last)
        tally, measures = chunks.report(self.setups, self.carry, self.reference, self.job.watched, with_policy=scored)
        policies = measures.pop("policy", None)
        self.carry, row = self.carry._replace(tally=tally), jax.device_get(measures)
        self._mark(row.pop("sound"))
        if self.judge is not None:
            losses = self.judge.losses(policies, self.optimum) if scored else np.nan
            row["policy_loss"] = np.full(self.job.width, losses, np.float32)
        for name, values in row.items():
            if name not in self.curves:
                self.curves[name] = blank(values, (self.budget.reports, self.job.width), name).T
            self.curves[name][:, self.reported] = (
                values if name == "episodes" else np.where(self.diverged_at < 0, values, np.nan)
            )
        self.reported += 1

    def _mark(self, sound: np.ndarray) -> None:
        if not sound.all():
            self.diverged_at = np.where((self.diverged_at < 0) & ~sound, self._steps, self.diverged_at)

    def _followers(self) -> Batch:
        episodes = self.job.run_options.evaluation_episodes
        wanted = np.where(self.diverged_at < 0, episodes, 0).astype(np.int32)
        return chunks.followers_of(self.setups, emptied(self.carry.learned), episodes, self.evaluation_words, wanted)

    def _score(self, between_segments: Callable[[], None]) -> None:
        if self.job.has_exact_return:
            returns = self.judge.returns(chunks.policies(self.setups, self.carry))
        else:
            episodes, followers = self.job.run_options.evaluation_episodes, self._followers()
            carry = chunks.start(followers)
            for carry in self.job.evaluator(self.device).until_quota(followers, carry):  # noqa: B007, B020
                between_segments()
            returns = np.asarray(carry.tally.total, float) / episodes
        self._mark(np.isfinite(returns))
        self.returns, self.finished = np.where(self.diverged_at < 0, returns, np.nan), True
