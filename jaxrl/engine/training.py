"""One chunk's way from its first step to its final scores. It can be saved and resumed between any two segments."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxrl.core import keys
from jaxrl.core.batches import Batch
from jaxrl.core.metrics import EPISODE_LENGTH, EPISODES, ONLINE_RETURN, POLICY_LOSS
from jaxrl.core.training_only import without_training_parts
from jaxrl.engine import checkpoint, chunks, moments, scoring
from jaxrl.engine.job import Job
from jaxrl.engine.loop import Carry
from jaxrl.engine.loss_curve import LossCurve
from jaxrl.engine.results import Arrays, blank, restored, section
from jaxrl.engine.scoring import Reference
from jaxrl.engine.yardstick import Yardstick


class Training:
    """`runs` are numbers within `job`, and `saved` is their checkpoint to go on from.

    Attributes:
        reported: the reports made so far.
        policies: those that the latest report scored, if any, [run, state] or [run, state, action].
        diverged_at: the step at which each run was first seen to have diverged, or −1, [run].
        has_return: whether each run's final return is a number, or is still to come, [run].
        steps: those taken so far, [run].
        episodes: those that had ended by the latest report, [run].
        steps_in_episodes: the steps that they took, [run].
        moment: the values of the fields that change, at the latest report. `yardstick` is for those.
    """

    def __init__(self, job: Job, runs: np.ndarray, device: Any, saved: Arrays | None) -> None:
        self.job = job
        self.runs = runs
        self.device = device
        self.budget = job.run_options.budget

        # A short chunk repeats a run rather than compile for another width.
        rows = np.minimum(np.arange(job.width), len(runs) - 1)
        self.configs, seeds = np.divmod(runs[rows], len(job.seeds))
        words, self.evaluation_words = chunks.run_words(job.seeds[seeds])
        experiments = job.experiments_of_runs(self.configs, words)
        self.experiments = experiments
        learned = None
        if job.initial_states is not None:
            learned = job.initial_states.of_runs(runs[rows])
            # The draws above are still the seed's own, so a run goes on in the problem that it had.
            words = job.initial_states.training_words(runs[rows], job.seeds[seeds])
        quota = np.zeros(job.width, np.int32) if self.budget.unit == "episode" else None
        self.setups = chunks.training_setups(*jax.device_put((experiments, words, quota), device))

        self.moment = moments.first(experiments, job.width) if job.changes else ({}, {})
        self.yardstick = Yardstick(job, moments.frozen(experiments, self.moment), self.configs, device)

        self.curves: Arrays = {}
        if saved is None:
            # A start that reads none of its arguments is tied to no device, and its reports would be compiled apart.
            self.carry = jax.device_put(chunks.start(self.setups, learned), device)
            self.reported = 0
            self.diverged_at = np.full(job.width, -1)
            self.steps_in_episodes = np.zeros(job.width, np.int64)
        else:
            self._restore(checkpoint.take(saved, rows))
        self._advance_to(self.carry)
        self.episodes = self._curve(EPISODES.name, np.zeros(0, np.int32)).sum(axis=1, dtype=np.int64)
        self.losses = LossCurve(self._curve(POLICY_LOSS.name, np.zeros(0, np.float32))) if job.has_policy_loss else None
        self.returns = np.full(job.width, np.nan)
        self.has_return = np.ones(job.width, bool)
        self.policies: Array | None = None
        self.finished = False

    def _restore(self, saved: Arrays) -> None:
        leaves = [saved[name] for name in self.job.leaf_names]
        self.carry = jax.device_put(restored(self.job.carry_shapes, leaves), self.device)
        self.curves = section(saved, "curves")
        self.reported = int(saved[checkpoint.REPORTED][0])
        self.diverged_at = saved[checkpoint.DIVERGED_AT]
        self.steps_in_episodes = saved[checkpoint.STEPS_IN_EPISODES]
        if self.job.has_policy_loss and not self.job.loss_at_every_report:
            # Only the last report has a loss, and the last of a smaller budget is no longer that.
            del self.curves[POLICY_LOSS.name]

    def _advance_to(self, carry: Carry) -> None:
        self.carry = carry
        low, high = (np.array(word, np.int64) for word in carry.clock)
        self.steps = ((high << 32) + low) * self.job.agent.collection.steps_per_update

    @property
    def share_done(self) -> float:
        if self.budget.unit == "episode" or self.finished:
            return self.reported / self.budget.reports
        return float(self.steps[0] / self.budget.total)

    def checkpoint(self, with_carry: bool) -> Arrays:
        """The results, so far if it has not finished, and `with_carry` all else that it takes to go on."""
        arrays = self._curves_so_far()
        arrays[checkpoint.RUNS] = self.runs
        arrays["finals/return"] = self.returns
        arrays["finals/steps"] = self.steps
        arrays["finals/diverged_at"] = np.where((self.diverged_at < 0) & ~self.has_return, self.steps, self.diverged_at)
        arrays[checkpoint.FINISHED] = np.full(self.job.width, self.finished)
        if with_carry:
            arrays[checkpoint.REPORTED] = np.full(self.job.width, self.reported)
            arrays[checkpoint.DIVERGED_AT] = self.diverged_at
            arrays[checkpoint.STEPS_IN_EPISODES] = self.steps_in_episodes
        for name, leaf in zip(self.job.leaf_names, jax.tree.leaves(self.carry), strict=True):
            if with_carry or not checkpoint.is_of_carry(name):
                # The next segment would overwrite the carry in place.
                arrays[name] = np.array(keys.as_numbers(leaf), copy=None if self.finished else True)
        backend = self.job.trainer(self.device).backend
        arrays[checkpoint.BACKEND] = np.array([backend.name, backend.reason])
        return checkpoint.take(arrays, slice(len(self.runs)))

    def compile_reports(self) -> None:
        """Compile the reports by making one, which needs neither the training nor the planner."""
        self._measure(jax.device_put(scoring.blank_reference(self.job.example, self.job.width)))
        if not self.job.has_exact_return:
            chunks.start(self._evaluation_setups())

    def compile_losses(self) -> None:
        if self.yardstick.scorer is not None:
            self.yardstick.scorer.compile_losses(
                chunks.policies.eval_shape(self.yardstick.experiments, self.carry.learned), self.device
            )

    def values_at(self, report: int) -> Arrays:
        """Each curve's value at a report that has been made, [run]. This scores any policies that were waiting."""
        return {
            name: curve[: len(self.runs), report] for name, curve in section(self._curves_so_far(), "curves").items()
        }

    def finish(
        self, between_segments: Callable[[], None], after_report: Callable[[int], None] = lambda _: None
    ) -> None:
        """`after_report` gets each report's number once its values are known. Either may raise, to stop the work."""
        train_until = self._train_until_step if self.budget.unit == "step" else self._train_until_episode
        for mark in self.budget.marks[self.reported :]:
            train_until(mark, between_segments)
            self._report()
            after_report(self.reported - 1)
        returns = self._final_returns(between_segments)
        # Kept apart from `diverged_at`: a policy that cannot be scored now does not spoil a run that trains further.
        self.has_return = np.isfinite(returns)
        self.returns = np.where((self.diverged_at < 0) & self.has_return, returns, np.nan)
        self.finished = True

    def _train_until_step(self, step: int, between_segments: Callable[[], None]) -> None:
        trainer = self.job.trainer(self.device)
        remaining = int(step - self.steps[0]) // self.job.agent.collection.steps_per_update
        while remaining:
            carry, done = trainer.run(self.setups, self.carry, remaining)
            self._advance_to(carry)
            remaining -= done
            between_segments()

    def _train_until_episode(self, episode: int, between_segments: Callable[[], None]) -> None:
        quota = (episode - self.episodes).astype(np.int32)
        self.setups = Batch(self.setups.tree._replace(quota=quota), self.setups.stacked)
        for carry in self.job.trainer(self.device).until_quota(self.setups, self.carry):
            self._advance_to(carry)
            between_segments()

    def _measure(self, reference: Reference | None) -> chunks.Report:
        with_policy = self.job.loss_at_every_report
        return chunks.report(
            self.yardstick.experiments, self.carry, reference, self.job.watched, with_policy=with_policy
        )

    def _follow_changes(self) -> None:
        moment = moments.after(self.experiments, self.steps, self.carry.drifted)
        if not moments.are_same(moment, self.moment):
            self.moment = moment
            self.yardstick = Yardstick(self.job, moments.frozen(self.experiments, moment), self.configs, self.device)

    def _report(self) -> None:
        if self.job.changes:
            self._follow_changes()
        report = self._measure(self.yardstick.references.training)
        self.carry = self.carry._replace(tally=report.tally)
        curves, is_sound = jax.device_get((report.curves, report.is_sound))
        self._flag_divergence(is_sound)
        has_diverged = self.diverged_at >= 0
        self.episodes += curves[EPISODES.name]
        if self.job.has_episode_length:
            lengths = self._episode_lengths(curves[EPISODES.name])
            curves[EPISODE_LENGTH.name] = lengths.astype(curves[ONLINE_RETURN.name].dtype)
        for name, values in curves.items():
            curve = self._curve(name, values)
            curve[:, self.reported] = values
            if name != EPISODES.name:
                curve[has_diverged, self.reported] = np.nan
        if self.losses is not None:
            self.policies = report.policy
            if self.policies is None and self.reported == self.budget.reports - 1:
                self.policies = chunks.policies(self.yardstick.experiments, self.carry.learned)
            if self.policies is not None:
                self.losses.add(self.reported, np.array(self.policies), self.yardstick, has_diverged)
        self.reported += 1

    def _curve(self, name: str, like: np.ndarray) -> np.ndarray:
        """[run, report]"""
        if name not in self.curves:
            # Transposed, so that each report is written to contiguous memory.
            self.curves[name] = blank(like, (self.budget.reports, self.job.width), name).T
        return self.curves[name]

    def _curves_so_far(self) -> Arrays:
        if self.losses is not None:
            self.losses.flush()
        return {f"curves/{name}": values for name, values in self.curves.items()}

    def _episode_lengths(self, episodes: np.ndarray) -> np.ndarray:
        """The mean steps of the `episodes` that have ended since the last report, or NaN if none has, [run]."""
        assert self.carry.episode is not None
        under_way = np.array(self.carry.episode.elapsed).reshape(self.job.width, -1).sum(axis=1)
        before = self.steps_in_episodes
        self.steps_in_episodes = self.steps - under_way
        return (self.steps_in_episodes - before) / np.where(episodes > 0, episodes, np.nan)

    def _flag_divergence(self, is_sound: np.ndarray) -> None:
        if not is_sound.all():
            self.diverged_at = np.where((self.diverged_at < 0) & ~is_sound, self.steps, self.diverged_at)

    def _evaluation_setups(self) -> Batch:
        episodes = self.job.run_options.evaluation_episodes
        quota = np.where(self.diverged_at < 0, episodes, 0).astype(np.int32)
        learned = without_training_parts(self.carry.learned)
        return chunks.evaluation_setups(self.yardstick.experiments, learned, episodes, self.evaluation_words, quota)

    def _final_returns(self, between_segments: Callable[[], None]) -> np.ndarray:
        if self.yardstick.scorer is not None and self.job.has_exact_return:
            assert self.policies is not None, "The last report scores the policies."
            return self.yardstick.scorer.returns(self.policies)
        setups = self._evaluation_setups()
        carry = chunks.start(setups)
        for carry in self.job.evaluator(self.device).until_quota(setups, carry):  # noqa: B007, B020
            between_segments()
        return np.asarray(carry.tally.returns.sum.total, float) / self.job.run_options.evaluation_episodes
