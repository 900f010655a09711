"""The runs of configurations that share a compiled program, cut into chunks."""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.extend
import numpy as np

from jaxrl.approximators.networks import has_network
from jaxrl.core.batches import Batch
from jaxrl.core.draws import undrawn_fields
from jaxrl.core.errors import InputError
from jaxrl.core.hashing import hash_of
from jaxrl.core.resources import cleared_with_programs
from jaxrl.core.spaces import Discrete, discrete
from jaxrl.core.structs import shapes_of
from jaxrl.core.training_only import without_training_parts
from jaxrl.engine import backends, checkpoint, chunks, devices, evaluation, identity, loop, moments, scoring
from jaxrl.engine.experiment import Experiment
from jaxrl.engine.initial_states import InitialStates
from jaxrl.engine.loop import Carry
from jaxrl.engine.results import RunOptions
from jaxrl.engine.scoring import ExactScorer, References
from jaxrl.engine.segments import SegmentTimer
from jaxrl.engine.solved_moments import SolvedMoments
from jaxrl.interface.collection import SingleSteps
from jaxrl.interface.episodes import has_durations
from jaxrl.planning.horizon import LONG_LIMIT

# Roughly what learning from one collected step keeps alive, beyond its observations.
_BYTES_FOR_A_STEP = 1024
_SMALL_PROBLEMS_AT_ONCE = 32


def _once(method: Callable[..., Any]) -> Callable[..., Any]:
    """Computed by the first thread to ask, while any others wait."""

    @functools.wraps(method)
    def cached(self: "Job", *arguments: Hashable) -> Any:
        key = method.__name__, *arguments
        with self.locks.setdefault(key, threading.Lock()):
            if key not in self.computed:
                self.computed[key] = method(self, *arguments)
            return self.computed[key]

    return cached


def _bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


@cleared_with_programs
@functools.lru_cache(maxsize=256)
def _program_bytes(compiled: Any) -> int:
    """Of its arguments and temporaries. The analysis takes milliseconds, which a small sweep would notice."""
    analysis = compiled.memory_analysis()
    return analysis.argument_size_in_bytes + analysis.temp_size_in_bytes if analysis else 0


def code_hashes(batch: Batch, first: Experiment) -> dict[str, str | None]:
    """Of what the user's code computes in a batch of experiments. Its `prepare` shows in the values that it gave."""
    hashes = identity.of_experiment(first)
    if hashes["learning"] is not None:
        hashes["learning"] = hash_of([hashes["learning"], jax.tree.leaves(batch.tree.agent)])
    return hashes


class Job:
    """Run number i is of experiment i // len(seeds) and seed i % len(seeds).

    Attributes:
        example: the first experiment, with any draws made, as it starts. All have its static fields and shapes.
        draws: whether the environments draw anything for each run.
        changes: whether they change during a run.
        has_policy_loss: whether policies can be scored against the optimum of a model.
        has_episode_length: whether the steps of the episodes that have ended are known exactly at each report.
        evaluation_environments: those in which a final policy plays at once, if it has to be played.
        report_environments: the same at each report.
        initial_states: what the runs have learned before their first step, if anything.
        width: the runs in a chunk.
        kept: the shapes of what the results keep of one run's learned state.
        carry_shapes: those of the carry of a chunk of one run.
        carry_bytes: of what the results leave out of all the runs' carries.
    """

    def __init__(
        self,
        experiments: Sequence[Experiment],
        run_options: RunOptions,
        initial_states: InitialStates | None = None,
        width: int | None = None,
        processors: int | None = None,
    ) -> None:
        """Unless `width` is given, it suits so many `processors`, which by default are JAX's."""
        self._asked_width = width
        self._processors = processors
        self.initial_states = initial_states
        self.experiments = experiments
        self.run_options = run_options
        self.runs = len(experiments) * len(run_options.seeds)
        self.batch = Batch.of(experiments)
        self.locks: dict[Hashable, threading.Lock] = {}
        self.computed: dict[tuple[Hashable, ...], Any] = {}

        first = experiments[0]
        first.check()
        self.agent = first.agent
        self.code = code_hashes(self.batch, first)
        run_options.budget.check(self.agent)
        self.draws = bool(undrawn_fields(first.env) or undrawn_fields(first.evaluation_env))
        self.changes = first.is_changing
        self.example = (first.for_run(jax.random.key(0)) if self.draws else first).at_start()

        # A policy with memory is no function of the state, so the model cannot score it.
        self.has_policy_loss = self.example.scored_in.has_mdp and not self.agent.has_memory
        self.has_exact_return = self.has_policy_loss and scoring.has_exact_return(self.example.scored_in)
        self.plays_final_episodes = not (self.has_exact_return or first.has_game_tree)
        self.loss_at_every_report = self.has_policy_loss and scoring.is_small(self.example.scored_in)
        self.watched = self._watched_states()

        setups, carry = self.shapes(1)
        self.carry_shapes = carry
        if initial_states is not None:
            # This refuses the states of another agent.
            chunks.start.eval_shape(setups, initial_states.of_runs(np.zeros(1, int)))
        episodes = run_options.evaluation_episodes
        self.evaluation_environments = evaluation.environments_for(self.agent, carry.learned, episodes)
        self.report_environments = evaluation.environments_at_reports(self.agent, self.evaluation_environments)
        self.has_episode_length = self._knows_episode_lengths(carry)
        self.kept = carry.learned if run_options.keep_buffers else without_training_parts(carry.learned)
        self.run_bytes = _bytes(carry) + self._working_bytes()
        curves = (6 if self.has_policy_loss else 4) + len(self.watched) + len(first.metrics)
        self.result_bytes = self.runs * (_bytes((self.kept, carry.drifted)) + 4 * curves * run_options.budget.reports)
        self.carry_bytes = self.runs * (_bytes(carry) - _bytes((self.kept, carry.drifted)))
        self.choose_width(self.runs)

    def choose_width(self, runs: int) -> None:
        """Set the width for training so many of the runs."""
        with_network = has_network(self.carry_shapes.learned)
        reports = self.run_options.budget.reports
        usual_width = devices.chunk_width(runs, self.run_bytes, with_network, reports, self._processors)
        self.width = min(self._asked_width, runs) if self._asked_width else usual_width
        if with_network:
            # Products in a batch of one round differently, so a run would depend on the size of its study.
            self.width = max(self.width, 2)

    @functools.cached_property
    def leaf_names(self) -> list[str]:
        """The name in a checkpoint of each leaf of the carry."""
        return checkpoint.leaf_names(self.carry_shapes, self.run_options.keep_buffers)

    @functools.cached_property
    def seeds(self) -> np.ndarray:
        seeds = self.run_options.seeds
        if isinstance(seeds, range):
            return np.arange(seeds.start, seeds.stop, seeds.step).astype(np.uint32)
        return np.array(seeds, np.uint32)

    def _working_bytes(self) -> int:
        """Roughly what a run holds beside its carry: one update's experience, and its own draws."""
        space = self.example.env.observation_space
        observation_bytes = 4 if isinstance(space, Discrete) else 4 * space.size
        collected = self.agent.collection.steps_per_update * (_BYTES_FOR_A_STEP + 4 * observation_bytes)
        return collected + (_bytes(shapes_of(self.example)) if self.draws else 0)

    def _knows_episode_lengths(self, carry: Carry) -> bool:
        """They are all the steps but those of the episodes under way, of which the loop knows only the time."""
        if carry.episode is None:
            return False
        if self.run_options.budget.unit == "episode" and isinstance(self.agent.collection, SingleSteps):
            return True  # At a report, no episode is under way.
        return not has_durations(self.example.env)

    def _watched_states(self) -> dict[str, int]:
        """The state of each curve of a utility estimate."""
        if not self.run_options.watch:
            return {}
        env = self.example.env
        if not self.agent.estimates_utility:
            raise InputError(f"{self.agent.class_name} does not estimate utilities, so there are none to watch.")
        if self.agent.has_memory or (env.computes_legal_actions and not env.has_mdp):
            raise InputError("watch needs utilities of the state alone: no memory, and with legal(), an mdp() too.")
        states = discrete(env.observation_space, "watch", "states")
        return {f"utility {label}": states.index(label, "state") for label in self.run_options.watch}

    def experiments_of_runs(self, configs: np.ndarray, words: np.ndarray) -> Batch:
        """For the runs of these configurations, [run], whose keys come from these words, [run, 2]."""
        experiments = self.batch.take(configs)
        return jax.device_get(chunks.draw_environments(experiments, words)) if self.draws else experiments

    def _example_chunk(self, width: int) -> Batch:
        """Of environments that do not change."""
        experiments = self.experiments_of_runs(np.zeros(width, int), np.zeros((width, 2), np.uint32))
        return moments.frozen(experiments, moments.first(experiments, width)) if self.changes else experiments

    def training_example(self, seeds: np.ndarray) -> Batch:
        """The setups of the first configuration's runs with these seeds."""
        words, _ = chunks.run_words(seeds.astype(np.uint32))
        quota = np.full(len(seeds), chunks.NO_QUOTA) if self.run_options.budget.unit == "episode" else None
        return chunks.training_setups(self.experiments_of_runs(np.zeros(len(seeds), int), words), words, quota)

    def _evaluation_setups(self, environments: int, training: Batch, carry: Carry) -> Batch:
        words = training.tree.run
        quota = np.full(len(words), chunks.NO_QUOTA)
        learned = without_training_parts(carry.learned)
        return chunks.evaluation_setups(self._example_chunk(len(words)), learned, environments, words, quota)

    def _evaluation_example(self, environments: int, seeds: np.ndarray) -> Batch:
        """Of policies that have learned nothing yet."""
        training = self.training_example(seeds)
        return self._evaluation_setups(environments, training, chunks.start(training))

    def shapes(self, width: int) -> tuple[Batch, Carry]:
        """Of the setups and the carry of a chunk."""
        setups = shapes_of(self.training_example(np.zeros(width, int)))
        return setups, chunks.start.eval_shape(setups)

    def largest_array(self) -> int:
        """The bytes of the largest value in a chunk's step. The compiler may find that it need not hold it."""
        setups, carry = self.shapes(self.width)
        jaxprs = [jax.make_jaxpr(lambda setups, carry: setups.map(loop.step, carry))(setups, carry).jaxpr]
        largest = 0
        while jaxprs:
            jaxpr = jaxprs.pop()
            values = (variable.aval for equation in jaxpr.eqns for variable in equation.outvars)
            largest = max([largest, *(_bytes(value) for value in values if isinstance(value, jax.core.ShapedArray))])
            jaxprs += jax.extend.core.subjaxprs(jaxpr)
        return largest

    def chunk_bytes(self, device: Any) -> int:
        """What a chunk takes while it trains, as its compiled program has it."""
        return _program_bytes(self.trainer(device).backend.advance)

    def release(self) -> None:
        """Let go of the compiled programs, once every chunk is done."""
        self.computed.clear()

    @_once
    def trainer(self, device: Any) -> SegmentTimer:
        name = self.run_options.backend
        return SegmentTimer(backends.choose(name, *self.shapes(self.width), device, self.training_example))

    @_once
    def evaluator(self, device: Any, environments: int) -> SegmentTimer:
        setups = shapes_of(self._evaluation_setups(environments, *self.shapes(self.width)))
        name = "xla" if self.run_options.backend == "xla" else "auto"
        carry = chunks.start.eval_shape(setups)
        example = functools.partial(self._evaluation_example, environments)
        return SegmentTimer(backends.choose(name, setups, carry, device, example))

    def scorer(self, experiments: Batch) -> ExactScorer:
        """For the policies of a chunk."""
        return ExactScorer(Batch.arranged(lambda experiment: experiment.scored_in, experiments), self._longest_limit)

    @functools.cached_property
    def time_limits(self) -> np.ndarray:
        """Those under which the policies are scored, [configuration]."""
        return np.array([int(experiment.scored_in.time_limit) for experiment in self.experiments])

    @functools.cached_property
    def return_bounds(self) -> np.ndarray:
        """The least and the most that a policy can expect, as far as is known, [configuration, 2]."""
        envs = [experiment.scored_in for experiment in self.experiments]
        return np.tile([-np.inf, np.inf], (len(envs), 1)) if envs[0].is_changing else scoring.return_bounds(envs)

    @functools.cached_property
    def _longest_limit(self) -> int:
        return int(self.time_limits.max())

    @functools.cached_property
    def has_exact_curve(self) -> np.ndarray:
        """Whether each configuration's return is computed at every report, since to play would cost more."""
        if not self.has_exact_return:
            return np.zeros(len(self.experiments), bool)
        return scoring.has_cheap_return(self.example.scored_in) | (self.time_limits > LONG_LIMIT)

    @property
    def plays_at_reports(self) -> bool:
        is_exact = self.has_exact_curve.all() or self.example.has_game_tree
        return self.run_options.budget.reports > 1 and not is_exact

    @_once
    def compile_returns(self, device: Any) -> None:
        """Compile what gives the final policies' returns, which needs nothing from the training."""
        if self.plays_final_episodes:
            self.evaluator(device, self.evaluation_environments)
        elif self.has_exact_return and self._longest_limit <= LONG_LIMIT:
            # This scores a made-up policy, which under a longer limit could take long.
            experiments = self._example_chunk(self.width)
            _, carry = self.shapes(self.width)
            policies = chunks.policies.eval_shape(shapes_of(experiments), carry.learned)
            self.scorer(experiments).compile_returns(policies, device)

    @_once
    def references(self) -> References:
        """The exact answers of each configuration, unless its runs need `references_of_runs`."""
        return References(None, None) if self.draws or self.changes else scoring.references(self.experiments)

    def references_of_runs(self, experiments: Batch, configs: np.ndarray) -> References:
        """For a chunk's runs, which are of these configurations, in their environments as they now are."""
        if not (self.draws or self.changes):
            return jax.tree.map(lambda array: array[configs], self.references())
        if self.draws:
            return scoring.references_by_run(experiments, self.width)
        return self._solved_moments().references(experiments, self.width)

    @_once
    def _solved_moments(self) -> SolvedMoments:
        # Under a budget of steps, all the runs of a configuration are at one moment. Otherwise each may have its own.
        batch = min(len(self.experiments), self.width // len(self.seeds) + 2)
        if self.run_options.budget.unit == "episode" and self.loss_at_every_report:
            batch = max(batch, _SMALL_PROBLEMS_AT_ONCE)
        space = self.example.env.observation_space
        return SolvedMoments(min(batch, self.width), space.size if isinstance(space, Discrete) else 0)
