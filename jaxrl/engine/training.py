"""One chunk's way from its first step to its final scores. It can be saved and resumed between any two segments."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxrl.core import keys
from jaxrl.core.batches import Batch
from jaxrl.core.metrics import (
    EPISODE_LENGTH,
    EPISODES,
    EVALUATION_RETURN,
    ONLINE_RETURN,
    POLICY_LOSS,
    REWARD_RATE,
    TRUNCATED_EPISODES,
)
from jaxrl.core.training_only import without_training_parts
from jaxrl.engine import checkpoint, chunks, evaluation, moments, scoring
from jaxrl.engine.exact_curves import ExactCurves
from jaxrl.engine.job import Job
from jaxrl.engine.loop import Carry
from jaxrl.engine.results import Arrays, blank, restored, section
from jaxrl.engine.scoring import Reference
from jaxrl.engine.yardstick import Yardstick
from jaxrl.games.contest import is_self_play

_RATE_BITS = 21


class Training:
    """`runs` are numbers within `job`, and `saved` is their checkpoint to go on from.

    Attributes:
        reported: the reports made so far.
        evaluated: those of them that are complete. The last of a budget never is: it takes the final return, and gets
            the usual evaluation only if the budget grows.
        diverged_at: the step at which each run was first seen to have diverged, or −1, [run].
        finals: the final scores, once it has finished, each [run].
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
            self.evaluated = 0
            self.diverged_at = np.full(job.width, -1)
            self.steps_in_episodes = np.zeros(job.width, np.int64)
        else:
            self._restore(checkpoint.take(saved, rows))
        self._advance_to(self.carry)
        self.episodes = self._curve(EPISODES.name, np.zeros(0, np.int32)).sum(axis=1, dtype=np.int64)
        self.has_exact_curve = job.has_exact_curve[self.configs]
        self._curve(EVALUATION_RETURN.name, np.zeros(0, float))
        if job.has_policy_loss:
            self._curve(POLICY_LOSS.name, np.zeros(0, np.float32))
        exact = [EVALUATION_RETURN, POLICY_LOSS] if job.loss_at_every_report else [EVALUATION_RETURN]
        exact_curves = {metric.name: self.curves[metric.name] for metric in exact}
        self.exact_curves = ExactCurves(exact_curves, np.flatnonzero(self.has_exact_curve))
        self.finals: Arrays = {"return": np.full(job.width, np.nan)}
        self.finished = False

    def _restore(self, saved: Arrays) -> None:
        leaves = [saved[name] for name in self.job.leaf_names]
        self.carry = jax.device_put(restored(self.job.carry_shapes, leaves), self.device)
        self.curves = section(saved, "curves")
        self.reported = int(saved[checkpoint.REPORTED][0])
        self.evaluated = int(saved[checkpoint.EVALUATED][0])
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
    def is_evaluating(self) -> bool:
        """A checkpoint holds nothing of an evaluation, so one that is stopped has to begin again."""
        return self.evaluated < self.reported

    @property
    def share_done(self) -> float:
        if self.budget.unit == "episode" or self.finished:
            return self.reported / self.budget.reports
        return float(self.steps[0] / self.budget.total)

    def checkpoint(self, with_carry: bool) -> Arrays:
        """The results, so far if it has not finished, and `with_carry` all else that it takes to go on."""
        arrays = self._curves_so_far()
        arrays[checkpoint.RUNS] = self.runs
        arrays |= {f"finals/{name}": values for name, values in self.finals.items()}
        arrays["finals/steps"] = self.steps
        # Kept apart from `diverged_at`: a policy that cannot be scored now does not spoil a run that trains further.
        lacks_return = self.finished & (self.diverged_at < 0) & np.isnan(self.finals["return"])
        arrays["finals/diverged_at"] = np.where(lacks_return, self.steps, self.diverged_at)
        arrays[checkpoint.FINISHED] = np.full(self.job.width, self.finished)
        if with_carry:
            arrays[checkpoint.REPORTED] = np.full(self.job.width, self.reported)
            arrays[checkpoint.EVALUATED] = np.full(self.job.width, self.evaluated)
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
        if self.job.plays_final_episodes:
            chunks.start(self._evaluation_setups(self.job.evaluation_environments, self.evaluation_words, 0))

    def compile_evaluation(self) -> None:
        """Compile the playing of episodes at reports."""
        self.job.evaluator(self.device, self.job.report_environments)
        chunks.start(self._evaluation_setups(self.job.report_environments, self.evaluation_words, 0))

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
        marks = self.budget.marks
        if self.is_evaluating and self.job.changes:
            self._follow_changes()
        while self.reported < len(marks):
            if self.is_evaluating:
                self._evaluate_report(between_segments)
                after_report(self.reported - 1)
            train_until(marks[self.reported], between_segments)
            self._report()
        self.finals = self._final_scores(between_segments)
        self.finished = True
        after_report(self.reported - 1)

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
        with_policy = bool(self.job.has_exact_curve.any())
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
        if is_self_play(self.job.example.env):
            # What an agent wins from itself says nothing of its strength.
            curves[ONLINE_RETURN.name] = np.full_like(curves[ONLINE_RETURN.name], np.nan)
        if self.job.has_episode_length:
            lengths = self._episode_lengths(curves[EPISODES.name])
            curves[EPISODE_LENGTH.name] = lengths.astype(curves[ONLINE_RETURN.name].dtype)
        for name, values in curves.items():
            curve = self._curve(name, values)
            curve[:, self.reported] = values
            if name != EPISODES.name:
                curve[has_diverged, self.reported] = np.nan
        if report.policy is not None:
            self.exact_curves.add(self.reported, np.array(report.policy), self.yardstick, has_diverged)
        self.reported += 1

    def _curve(self, name: str, like: np.ndarray) -> np.ndarray:
        """[run, report]"""
        if name not in self.curves:
            # Transposed, so that each report is written to contiguous memory.
            self.curves[name] = blank(like, (self.budget.reports, self.job.width), name).T
        return self.curves[name]

    def _curves_so_far(self) -> Arrays:
        self.exact_curves.flush()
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

    def _evaluation_setups(self, environments: int, words: np.ndarray, episodes: np.ndarray | int) -> Batch:
        quota = np.where(self.diverged_at < 0, episodes, 0).astype(np.int32)
        learned = without_training_parts(self.carry.learned)
        return chunks.evaluation_setups(self.yardstick.experiments, learned, environments, words, quota)

    def _play(
        self, environments: int, words: np.ndarray, episodes: np.ndarray | int, between_segments: Callable[[], None]
    ) -> Carry:
        """The evaluator's carry, once each run that has not diverged has played so many episodes of its policy."""
        setups = self._evaluation_setups(environments, words, episodes)
        carry = chunks.start(setups)
        for carry in self.job.evaluator(self.device, environments).until_quota(setups, carry):  # noqa: B007, B020
            between_segments()
        return carry

    def _evaluate_report(self, between_segments: Callable[[], None]) -> None:
        """Play a few episodes for the runs whose curve is not exact."""
        plays = ~self.has_exact_curve & (self.diverged_at < 0)
        report = self.reported - 1
        if self.job.plays_at_reports and not evaluation.is_played_at(self.budget, report):
            # If the budget has grown, the final return of the smaller one is here.
            self.curves[EVALUATION_RETURN.name][plays, report] = np.nan
        elif self.job.plays_at_reports and plays.any():
            limits = self.job.time_limits[self.configs]
            episodes = evaluation.episodes_at_report(
                self.budget, report, limits, self.job.run_options.evaluation_episodes
            )
            environments = self.job.report_environments
            episodes = -(-episodes // environments) * environments
            carry = self._play(
                environments, chunks.report_words(self.evaluation_words, report), episodes * plays, between_segments
            )
            returns = np.asarray(carry.tally.returns.sum.total, float) / episodes
            self.curves[EVALUATION_RETURN.name][plays, report] = returns[plays]
        self.evaluated = self.reported

    def _final_scores(self, between_segments: Callable[[], None]) -> Arrays:
        """They are NaN for a run that has diverged. The curves get their last values too."""
        self.exact_curves.flush()
        missing = [POLICY_LOSS] if self.job.has_policy_loss and not self.job.loss_at_every_report else []
        if self.job.has_exact_return and not self.has_exact_curve.all():
            missing.append(EVALUATION_RETURN)
        last: Arrays = {}
        if missing:
            policies = np.array(chunks.policies(self.yardstick.experiments, self.carry.learned))
            last = self.yardstick.scores([metric.name for metric in missing], np.arange(self.job.width), policies)
        finals: Arrays = {}
        if self.job.plays_final_episodes:
            episodes = self.job.run_options.evaluation_episodes
            carry = self._play(self.job.evaluation_environments, self.evaluation_words, episodes, between_segments)
            last[EVALUATION_RETURN.name] = np.asarray(carry.tally.returns.sum.total, float) / episodes
            finals[TRUNCATED_EPISODES.name] = np.asarray(carry.learned.truncated) / episodes
        for name, values in last.items():
            self.curves[name][:, -1] = np.where(self.diverged_at < 0, values, np.nan)
        finals["return"] = self.curves[EVALUATION_RETURN.name][:, -1]
        # The curves that it comes from are float32. Their rounding must not make one constant rate beat another.
        fractions, exponents = np.frexp(self._total_rewards() / self.steps)
        finals[REWARD_RATE.name] = np.ldexp(np.round(fractions * 2**_RATE_BITS), exponents - _RATE_BITS)
        return {name: np.where(np.isfinite(finals["return"]), values, np.nan) for name, values in finals.items()}

    def _total_rewards(self) -> np.ndarray:
        """Of all the episodes of the training, with those under way, [run]."""
        episodes = self.curves[EPISODES.name]
        by_report = np.where(episodes > 0, self.curves[ONLINE_RETURN.name].astype(float) * episodes, 0)
        # A running sum rounds alike however the array lies in memory.
        totals = by_report.cumsum(axis=1)[:, -1]
        if self.carry.episode is None:
            return totals
        return totals + np.array(self.carry.episode.score.total, float).reshape(self.job.width, -1).sum(axis=1)
