"""The value of a small game, and a policy that secures it, in float64."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from jaxrl.core import display
from jaxrl.core.spaces import Dict, Discrete, Space
from jaxrl.games.observation_table import ObservationTable
from jaxrl.games.tree import GameTree, sequences, tree_of
from jaxrl.interface.game import Game

# Rewards come in float32, so values that differ by less than this are taken to be equal.
_TIE = 1e-6


@dataclasses.dataclass(frozen=True, eq=False)
class GameSolution:
    """An equilibrium. With perfect information it chooses evenly among the best moves.

    Attributes:
        start_value: what player 0 can expect.
        probabilities: [position, action], over all the positions of `tree`.
    """

    start_value: float
    probabilities: np.ndarray = dataclasses.field(repr=False)
    game: Game = dataclasses.field(repr=False)
    tree: GameTree = dataclasses.field(repr=False)

    @property
    def table(self) -> ObservationTable:
        self.tree.require_observations_to_show_the_player("The player perfect")
        weights = np.zeros((len(self.tree.index.hashes), self.probabilities.shape[1]), np.float32)
        weights[self.tree.whole.rows] = self.probabilities
        return ObservationTable(self.tree.index, weights)

    def policy_by_label(self) -> dict[str, dict[str, float]]:
        """For each player and observation, the probability of each move that may be made."""
        whole = self.tree.whole
        _, firsts = np.unique(2 * whole.rows + whole.players, return_index=True)
        observations = jax.device_get(jax.vmap(self.game.observe)(self.tree.states))
        policy = {}
        for position in np.sort(firsts):
            seen = _label(self.game.observation_space, jax.tree.map(lambda leaf: leaf[position], observations))  # noqa: B023
            moves = zip(self.game.moves.labels, self.probabilities[position].tolist(), strict=True)
            policy[f"player {whole.players[position]}: {seen}"] = {move: chance for move, chance in moves if chance}
        return policy

    def columns(self) -> dict[str, list[str]]:
        policy = self.policy_by_label()
        moves = [", ".join(f"{move} ({chance:.3g})" for move, chance in each.items()) for each in policy.values()]
        return {"observation": list(policy), "moves": moves}

    def _repr_html_(self) -> str:
        return display.table(self.columns(), [f"Player 0 can expect {self.start_value:.6g}."])


def _label(space: Space, value: Any) -> str:
    if isinstance(space, Dict):
        return ", ".join(f"{key}={_label(part, value[key])}" for key, part in space.items())
    return space.labels[value] if isinstance(space, Discrete) else " ".join(f"{entry:g}" for entry in np.ravel(value))


def solve(game: Game) -> GameSolution:
    tree = tree_of(game)
    return GameSolution(*_equilibrium(tree), game, tree)


@functools.lru_cache(maxsize=16)
def _equilibrium(tree: GameTree) -> tuple[float, np.ndarray]:
    return _by_linear_programming(tree) if tree.hides_information else _by_backward_induction(tree)


def _by_backward_induction(tree: GameTree) -> tuple[float, np.ndarray]:
    values = np.zeros(0)
    best_moves: list[np.ndarray] = []
    for level in reversed(tree.levels):
        q = level.payoffs + np.append(values, 0)[level.children]
        to_mover = np.where(level.legal, level.signs[:, None] * q, -np.inf)
        best = to_mover.max(axis=1)
        best_moves.insert(0, to_mover >= (best - _TIE * np.abs(best))[:, None])
        values = level.signs * best
    is_best = np.concatenate(best_moves)
    return float(tree.start @ values) + 0.0, is_best / is_best.sum(axis=1, keepdims=True)


def _by_linear_programming(tree: GameTree) -> tuple[float, np.ndarray]:
    """In the sequence form (Koller, Megiddo and von Stengel, 1994).

    A player's plan x gives each of that player's moves the probability that all their moves up to it are chosen. So
    E x = e, which says that the moves of an information set sum to the move before it. Player 0 expects xᵀ A y.
    """
    from scipy import sparse

    whole = tree.whole
    actions = whole.legal.shape[1]
    information_sets, last_moves = sequences(tree)
    size = 1 + (information_sets.max() + 1) * actions
    moves = 1 + information_sets[:, None] * actions + np.arange(actions)

    positions, taken = np.nonzero(whole.legal)
    pairs = last_moves[positions]
    pairs[np.arange(len(pairs)), whole.players[positions]] = moves[positions, taken]
    payoffs = sparse.csr_array((_chances(tree)[positions] * whole.payoffs[positions, taken], pairs.T), (size, size))

    _, examples = np.unique(information_sets, return_index=True)

    def constraints(player: int) -> tuple[Any, np.ndarray]:
        """E, over the player's own moves alone, and which moves those are. Its first row says that x₀ = 1."""
        own = examples[whole.players[examples] == player]
        sets, legal_actions = np.nonzero(whole.legal[own])
        own_moves = moves[own[sets], legal_actions]
        rows = np.concatenate([[0], 1 + sets, 1 + np.arange(len(own))])
        columns = np.concatenate([[0], own_moves, last_moves[own, player]])
        entries = np.concatenate([np.ones(1 + len(sets)), -np.ones(len(own))])
        used = np.append(0, own_moves)
        return sparse.csc_array((entries, (rows, columns)), (1 + len(own), size))[:, used], used

    (first, first_moves), (second, second_moves) = constraints(0), constraints(1)
    payoffs = payoffs[first_moves][:, second_moves]
    plans = np.zeros(size)
    value, plans[first_moves] = _maximin(payoffs, first, second)
    _, plans[second_moves] = _maximin(-payoffs.T, second, first)
    weights = np.where(whole.legal & (plans[moves] > 1e-12), plans[moves], 0)
    # Where a player's own moves never lead, any move will do.
    weights = np.where(weights.any(axis=1, keepdims=True), weights, whole.legal)
    return value, weights / weights.sum(axis=1, keepdims=True)


def _chances(tree: GameTree) -> np.ndarray:
    """The probability of the start that each position comes from."""
    chances = [tree.start]
    for parents, _ in tree.onward_moves:
        chances.append(chances[-1][parents])
    return np.concatenate(chances)


def _maximin(payoffs: Any, own: Any, other: Any) -> tuple[float, np.ndarray]:
    """The value and the plan x of: maximise v₀, such that Fᵀ v ≤ Aᵀ x, E x = e and x ≥ 0. F is the other's E."""
    from scipy import optimize, sparse

    plan_size = own.shape[1]
    value_size = other.shape[0]
    linprog: Any = optimize.linprog
    result = linprog(
        c=-np.eye(1, plan_size + value_size, plan_size)[0],
        A_ub=sparse.hstack([-payoffs.T, other.T]),
        b_ub=np.zeros(other.shape[1]),
        A_eq=sparse.hstack([own, sparse.csr_array((own.shape[0], value_size))]),
        b_eq=np.eye(1, own.shape[0])[0],
        bounds=[(0, None)] * plan_size + [(None, None)] * value_size,
    )
    return 0.0 - result.fun, result.x[:plan_size]
