"""Tabular agents as Numba loops, one run after another: what a researcher would write instead of using jaxrl.

Each loop is compiled for one problem, so that its tables' shapes are constants. A step makes one 64-bit draw, whose
high half picks the outcome and whose low half picks the action. Indices come from unsigned arrays, which spares them
Numba's test for negative ones.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np

from jaxrl.interface.environment import Environment

REPORTS = 20

_STATES_PER_STEP = 32
_MOST_ACTIONS = 8
# Smaller traces become 0 before they can be subnormal, which is slow.
_LEAST_TRACE = np.float32(1e-30)
_ZERO = np.float32(0)
_ONE = np.float32(1)
_OUTCOME = np.dtype([("threshold", "u4"), ("successor", "u4"), ("reward", "f4"), ("ends", "?")], align=True)

_compiled = numba.njit(fastmath=True, error_model="numpy")
# Without its runtime, Numba counts no references to the arrays that these functions are given.
_inlined = numba.njit(fastmath=True, error_model="numpy", forceinline=True, _nrt=False)  # type: ignore[call-overload]


class Problem(NamedTuple):
    """`outcomes` is [state, action, outcome]. An outcome's threshold is the probability of those before it, × 2³²."""

    outcomes: np.ndarray
    starts: np.ndarray
    discount: np.float32
    time_limit: int

    @classmethod
    def of(cls, env: Environment) -> "Problem":
        mdp = env.mdp()
        start = np.asarray(mdp.start)
        starts = np.flatnonzero(start).astype(np.uint32)
        if not np.allclose(start[starts], 1 / len(starts)):
            raise ValueError("The Numba loops need start states that are equally likely.")
        if not np.all(mdp.available | mdp.terminal[:, None]) or mdp.instant is not None or mdp.scores is not None:
            raise ValueError("The Numba loops take no illegal actions, instant transitions or shaped rewards.")
        probabilities = np.asarray(mdp.probabilities, np.float64)
        outcomes = np.zeros(np.broadcast_shapes(mdp.successors.shape, probabilities.shape), _OUTCOME)
        outcomes["threshold"] = np.minimum((probabilities.cumsum(axis=-1) - probabilities) * 2**32, 2**32 - 1)
        outcomes["successor"] = mdp.successors
        outcomes["reward"] = mdp.rewards
        outcomes["ends"] = mdp.terminated
        return cls(outcomes, starts, np.float32(env.discount), int(env.time_limit or 2**62))


class Results(NamedTuple):
    returns: np.ndarray  # summed over the episodes that ended since the last report, [run, report]
    episodes: np.ndarray  # [run, report]
    utilities: np.ndarray  # at the end, [run, state]


# From the number of runs and the steps between two reports.
Loop = Callable[[int, int], Results]


@_inlined
def _splitmix(counter: np.uint64) -> tuple[np.uint64, np.uint64]:
    """SplitMix64: the next counter, and 64 random bits."""
    counter += np.uint64(0x9E3779B97F4A7C15)
    bits = (counter ^ (counter >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return counter, bits ^ (bits >> np.uint64(31))


@_inlined
def _below(bits: np.uint64, count: int) -> np.uint64:
    """A whole number below `count`, from the low half of the bits."""
    return (np.uint64(np.uint32(bits)) * np.uint64(count)) >> np.uint64(32)


@_inlined
def _start(starts: np.ndarray, counter: np.uint64) -> tuple[np.uint64, np.uint32]:
    counter, bits = _splitmix(counter)
    return counter, starts[_below(bits, len(starts))]


@_inlined
def _follow(outcomes: np.ndarray, state: int, action: int, bits: np.uint64) -> Any:
    """Counts the thresholds passed, since a search that stopped early would be a mispredicted branch."""
    draw = np.uint32(bits >> np.uint64(32))
    outcome = 0
    for each in range(1, outcomes.shape[2]):
        outcome += draw >= outcomes[state, action, each].threshold
    return outcomes[state, action, outcome]


@_inlined
def _greedy(q: np.ndarray, state: int) -> tuple[np.float32, int]:
    """The highest value, and the set of actions that have it, as a bit for each."""
    highest = q[state, 0]
    for action in range(1, q.shape[1]):
        highest = max(highest, q[state, action])
    best = 0
    for action in range(q.shape[1]):
        best |= (q[state, action] == highest) << action
    return highest, best


def _members(actions: int) -> np.ndarray:
    """The actions in each set, repeated so that a random column is a fair draw from the set, [set, column]."""
    if actions > _MOST_ACTIONS:
        raise ValueError(f"The Numba loops take at most {_MOST_ACTIONS} actions.")
    columns = np.lcm.reduce(np.arange(1, actions + 1))
    members = np.zeros((2**actions, columns), np.uint8)
    for subset in range(1, 2**actions):
        members[subset] = np.resize([action for action in range(actions) if subset >> action & 1], columns)
    return members


@_compiled
def _empty_results(runs: int, states: int) -> Results:
    return Results(np.zeros((runs, REPORTS)), np.zeros((runs, REPORTS), np.int64), np.zeros((runs, states), np.float32))


def q_learning(problem: Problem, learning_rate: float, epsilon: float) -> Loop:
    """ε-greedy, with ties broken at random.

    Each state's highest value and best actions are found when its row changes, so a step does not wait for them.
    """
    outcomes, starts, discount, time_limit = problem
    states, actions, _ = outcomes.shape
    members = _members(actions)
    all_actions = 2**actions - 1
    step_size = np.float32(learning_rate)
    explores_below = round(epsilon * 2**16)

    @_compiled
    def loop(runs: int, steps_per_report: int) -> Results:
        results = _empty_results(runs, states)
        counter = np.uint64(0)
        for run in range(runs):
            q = np.zeros((states, actions), np.float32)
            highest = np.zeros(states, np.float32)
            best = np.full(states, all_actions, np.uint16)
            counter, state = _start(starts, counter)
            age, score = 0, _ZERO
            for report in range(REPORTS):
                returns, episodes = 0.0, 0
                for _ in range(steps_per_report):
                    counter, bits = _splitmix(counter)
                    explores = np.uint16(bits) < explores_below
                    action = members[best[state] | explores * all_actions, _below(bits, members.shape[1])]
                    outcome = _follow(outcomes, state, action, bits)
                    target = outcome.reward + (_ZERO if outcome.ends else discount * highest[outcome.successor])
                    q[state, action] += step_size * (target - q[state, action])
                    highest[state], best[state] = _greedy(q, state)
                    state = outcome.successor
                    score += outcome.reward
                    age += 1
                    if outcome.ends or age == time_limit:
                        returns += score
                        episodes += 1
                        counter, state = _start(starts, counter)
                        age, score = 0, _ZERO
                results.returns[run, report] = returns
                results.episodes[run, report] = episodes
            results.utilities[run] = highest
        return results

    return loop


def td(problem: Problem, learning_rate: float, trace_decay: float) -> Loop:
    """True online TD(λ) under the random policy.

    Only the states met in this episode have traces. Those and their utilities are packed into slots, in the order met,
    so that a step is one vectorised pass over the slots in use.
    """
    outcomes, starts, discount, time_limit = problem
    states, actions, _ = outcomes.shape
    step_size = np.float32(learning_rate)
    decay = np.float32(discount * trace_decay)

    @_compiled
    def loop(runs: int, steps_per_report: int) -> Results:
        results = _empty_results(runs, states)
        counter = np.uint64(0)
        for run in range(runs):
            u = np.zeros(states, np.float32)
            # Slot 0 stands for none, and the last ones let a pass run on to the end of a vector.
            slot_of = np.zeros(states, np.uint32)
            state_in = np.zeros(states + 1, np.uint32)
            live_u = np.zeros(states + 32, np.float32)
            traces = np.zeros(states + 32, np.float32)
            used = 1
            counter, state = _start(starts, counter)
            age, score, old_value = 0, _ZERO, _ZERO
            for report in range(REPORTS):
                returns, episodes = 0.0, 0
                for _ in range(steps_per_report):
                    if slot_of[state] == 0:
                        slot_of[state] = used
                        state_in[used] = state
                        live_u[used] = u[state]
                        used += 1
                    counter, bits = _splitmix(counter)
                    outcome = _follow(outcomes, state, _below(bits, actions), bits)
                    slot = slot_of[state]
                    next_slot = slot_of[outcome.successor]
                    value = live_u[slot]
                    next_value = live_u[next_slot] if next_slot else u[outcome.successor]
                    target = outcome.reward + (_ZERO if outcome.ends else discount * next_value)
                    error = target - old_value
                    trace = traces[slot] + step_size * (_ONE - traces[slot])
                    for each in range((used + 31) // 32 * 32):
                        live_u[each] += error * traces[each]
                        traces[each] = decay * traces[each] if traces[each] > _LEAST_TRACE else _ZERO
                    live_u[slot] = value + error * trace - step_size * (value - old_value)
                    traces[slot] = decay * trace
                    old_value = next_value
                    state = outcome.successor
                    score += outcome.reward
                    age += 1
                    if outcome.ends or age == time_limit:
                        for each in range(1, used):
                            u[state_in[each]] = live_u[each]
                            slot_of[state_in[each]] = 0
                            traces[each] = 0
                        used = 1
                        returns += score
                        episodes += 1
                        counter, state = _start(starts, counter)
                        age, score = 0, _ZERO
                results.returns[run, report] = returns
                results.episodes[run, report] = episodes
            for each in range(1, used):
                u[state_in[each]] = live_u[each]
            results.utilities[run] = u
        return results

    return loop


class _Model(NamedTuple):
    """What active ADP has counted, and the terms of its backups, which change only for the action just taken."""

    successors: np.ndarray  # [state, action, outcome]
    counts: np.ndarray  # [state, action, outcome]
    continuations: np.ndarray  # the counts of the transitions that did not end the episode, [state, action, outcome]
    weights: np.ndarray  # probability times discount, [state, action, outcome]
    rewards: np.ndarray  # [state, action]
    visits: np.ndarray  # [state, action]


@_inlined
def _count(model: _Model, state: int, action: int, outcome: Any, discount: np.float32) -> None:
    entry = 0
    while model.counts[state, action, entry] and model.successors[state, action, entry] != outcome.successor:
        entry += 1
    model.successors[state, action, entry] = outcome.successor
    model.counts[state, action, entry] += 1
    model.continuations[state, action, entry] += not outcome.ends
    model.visits[state, action] += 1
    share = _ONE / np.float32(model.visits[state, action])
    model.rewards[state, action] += share * (outcome.reward - model.rewards[state, action])
    for each in range(model.weights.shape[2]):
        model.weights[state, action, each] = discount * share * np.float32(model.continuations[state, action, each])


@_inlined
def _action_value(model: _Model, u: np.ndarray, state: int, action: int) -> np.float32:
    value = model.rewards[state, action]
    for each in range(model.weights.shape[2]):
        value += model.weights[state, action, each] * u[model.successors[state, action, each]]
    return value


@_inlined
def _back_up(model: _Model, u: np.ndarray, floors: np.ndarray, state: int) -> np.float32:
    highest = floors[state]
    for action in range(model.rewards.shape[1]):
        highest = max(highest, _action_value(model, u, state, action))
    return highest


@_inlined
def _wrapped(state: int, states: int) -> np.uint64:
    """The remainder, without a division, for a state that is less than one lap ahead."""
    return np.uint64(state if state < states else state - states)


def active_adp(problem: Problem, optimism: float, tries: int, sweeps: int) -> Loop:
    """Optimistic exploration, with the backups of `jaxrl.agents.active_adp`.

    A state with a little-tried action is worth at least R⁺, so a floor for each state does the exploration function's
    work in a backup.
    """
    outcomes, starts, discount, time_limit = problem
    states, actions, width = outcomes.shape
    members = _members(actions)
    in_turn = min(states, _STATES_PER_STEP)
    backs_up_all = in_turn == states
    r_plus = np.float32(optimism)
    no_floor = np.finfo(np.float32).min

    @_compiled
    def loop(runs: int, steps_per_report: int) -> Results:
        results = _empty_results(runs, states)
        counter = np.uint64(0)
        for run in range(runs):
            model = _Model(
                np.zeros((states, actions, width), np.uint32),
                np.zeros((states, actions, width), np.int32),
                np.zeros((states, actions, width), np.int32),
                np.zeros((states, actions, width), np.float32),
                np.zeros((states, actions), np.float32),
                np.zeros((states, actions), np.int32),
            )
            u = np.zeros(states, np.float32)
            floors = np.full(states, r_plus)
            backed_up = np.zeros(in_turn, np.float32)
            q = np.zeros((1, actions), np.float32)
            first = 0
            counter, state = _start(starts, counter)
            age, score = 0, _ZERO
            for report in range(REPORTS):
                returns, episodes = 0.0, 0
                for _ in range(steps_per_report):
                    optimistic = _back_up(model, u, floors, state)
                    for each in range(actions):
                        little_tried = model.visits[state, each] < tries
                        q[0, each] = optimistic if little_tried else _action_value(model, u, state, each)
                    counter, bits = _splitmix(counter)
                    action = members[_greedy(q, 0)[1], _below(bits, members.shape[1])]
                    outcome = _follow(outcomes, state, action, bits)
                    _count(model, state, action, outcome, discount)
                    if model.visits[state, action] == tries and model.visits[state].min() == tries:
                        floors[state] = no_floor
                    for _ in range(sweeps):
                        for each in range(in_turn):
                            backed_up[each] = _back_up(model, u, floors, _wrapped(first + each, states))
                        if not backs_up_all:
                            u[state] = _back_up(model, u, floors, state)
                        for each in range(in_turn):
                            u[_wrapped(first + each, states)] = backed_up[each]
                    first = 0 if backs_up_all else (first + in_turn) % states
                    state = outcome.successor
                    score += outcome.reward
                    age += 1
                    if outcome.ends or age == time_limit:
                        returns += score
                        episodes += 1
                        counter, state = _start(starts, counter)
                        age, score = 0, _ZERO
                results.returns[run, report] = returns
                results.episodes[run, report] = episodes
            results.utilities[run] = u
        return results

    return loop
