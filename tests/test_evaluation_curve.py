"""`evaluation_return`, `reward_rate` and `truncated_episodes`, against shorter runs and against arithmetic."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl as rl
from jaxrl.engine import evaluation
from jaxrl.engine.budget import Budget


@rl.struct
class Fuse:
    """Each step pays 2, and ends the episode with a chance of `hazard`."""

    hazard: float = 0.1
    time_limit: int = 7
    discount: float = 0.9
    observation_space = rl.Box([0.0], [1.0])
    action_space = rl.Discrete(2)

    def reset(self, key):
        return jnp.zeros(1)

    def observe(self, state):
        return state

    def step(self, key, state, action):
        return state, 2.0, jax.random.uniform(key) < self.hazard


@pytest.mark.parametrize(("agent", "env"), [("q-learning", "4x3"), ("actor-critic", "4x3"), ("q-learning", "cliff")])
@pytest.mark.slow
def test_an_exact_curve_has_the_returns_of_shorter_studies(agent, env):
    def sweep(steps, reports):
        return rl.sweep(agent, env, {"slip": [0.0, 0.2]}, seeds=8, steps=steps, reports=reports).data

    curve = sweep(2000, 20).evaluation_return
    for steps in 100, 700, 2000:
        np.testing.assert_allclose(curve.sel(step=steps), sweep(steps, 1)["return"], rtol=1e-9, atol=1e-9)


@pytest.mark.slow
def test_a_played_curve_agrees_with_exact_returns_and_ends_at_the_return():
    def sweep(steps, reports):
        return rl.sweep("q-learning", "gymnasium:Taxi-v4", seeds=256, steps=steps, reports=reports).data

    data = sweep(60_000, 3)
    np.testing.assert_array_equal(data.evaluation_return[..., -1], data["return"])
    errors = (data.evaluation_return.sel(step=40_000) - sweep(40_000, 1)["return"]).values
    assert errors.std() > 0
    assert abs(errors.mean()) < 4 * errors.std() / 256**0.5


@pytest.mark.slow
def test_a_policy_that_never_ends_is_not_played_under_a_huge_time_limit():
    limits = {"time_limit": [50, 10**7]}
    data = rl.sweep(rl.agent("q-learning", epsilon=0.0), "sparse-grid", limits, seeds=2, steps=40, reports=2).data
    assert np.isfinite(data.evaluation_return).all()


@pytest.mark.parametrize("agent", ["random", rl.agent("dqn", width=8, batch_size=4, capacity=100)], ids=["one", "many"])
@pytest.mark.slow
def test_played_scores_match_arithmetic(agent):
    study = rl.sweep(agent, Fuse(), {"hazard": [0.0, 0.1, 1.0]}, seeds=64, steps=200, reports=4)
    hazard = np.array([0.0, 0.1, 1.0])
    np.testing.assert_allclose(study.table().truncated_episodes, (1 - hazard) ** 7, atol=0.05)
    expected = 2 * sum((1 - hazard) ** step for step in range(7))
    np.testing.assert_allclose(study.data.evaluation_return.mean(["seed", "step"]), expected, atol=0.9)
    np.testing.assert_array_equal(study.data.evaluation_return.sel(hazard=0.0), 14)
    # Episodes that were still under way count too.
    np.testing.assert_array_equal(study.data.reward_rate, 2)
    some_curve = study.data.evaluation_return.sel(hazard=0.1).values[:, :-1]
    assert np.any(some_curve[:, 0] != some_curve[:, 1])


@pytest.mark.parametrize(
    ("budget", "expected"),
    [
        (Budget("step", 200_000, 20), [16, 5, 1]),
        (Budget("episode", 100, 100), [1] * 3),
        (Budget("episode", 600, 10), [3] * 3),
    ],
)
def test_evaluation_takes_a_twentieth_of_the_training(budget, expected):
    assert evaluation.episodes_at_report(budget, 1, np.array([10, 100, 5000]), 16).tolist() == expected


@pytest.mark.slow
def test_area_and_reward_rate_tell_apart_learners_that_end_alike():
    agent = rl.agent("dyna-q", model="last")
    study = rl.sweep(agent, "maze", {"planning_steps": [0, 50]}, seeds=16, episodes=60, reports=20)
    assert study.table()["return"].tolist() == [1, 1]
    assert study.table().best.tolist() == [False, True] and study.table().tied.all()
    assert study.best().settings == {"planning_steps": 50}
    for objective in "area", "reward_rate":
        table = study.with_objective(objective).table()
        assert table.best.tolist() == table.tied.tolist() == [False, True]


@pytest.mark.parametrize("objective", ["area", "reward_rate"])
def test_runs_that_were_saved_without_an_objective_are_not_ranked_by_it(objective):
    study = rl.sweep("q-learning", "4x3", {"slip": [0.0, 0.2]}, seeds=8, steps=100)
    curves, finals = jax.tree.map(np.copy, (study.curves, study.finals))
    curves["evaluation_return"][0] = finals["reward_rate"][0] = np.nan
    with pytest.raises(rl.InputError, match="earlier releases"):
        dataclasses.replace(study, curves=curves, finals=finals).with_objective(objective)


def test_an_area_weights_uneven_reports_by_their_windows():
    study = rl.sweep("q-learning", "4x3", {"slip": [0.0, 0.2]}, seeds=8, steps=1000, reports=[50, 100, 1000])
    expected = (study.data.evaluation_return.values @ [0.05, 0.05, 0.9]).mean(axis=1)
    np.testing.assert_allclose(study.with_objective("area").table().objective, expected)


def test_a_played_curve_skips_close_reports_of_episodes_and_its_area_counts_the_gaps(tmp_path):
    def sweep(episodes, out):
        return rl.sweep("random", Fuse(), seeds=4, episodes=episodes, out=out)

    study = sweep(300, None)
    curve = study.data.evaluation_return.values
    (played,) = np.nonzero(np.isfinite(curve).all(axis=0))
    gaps = np.diff(played, prepend=-1)
    assert np.isfinite(curve).sum() == 4 * len(played) and played[-1] == 299 and len(played) < 70
    assert np.all(gaps[:19] == 1) and gaps.max() <= 20 and np.all(gaps <= 1 + played / 5)
    expected = (curve[:, played] @ gaps).mean() / 300
    np.testing.assert_allclose(study.with_objective("area").table().objective, expected, rtol=1e-6)
    sweep(155, tmp_path)
    np.testing.assert_array_equal(sweep(300, tmp_path).data.evaluation_return, curve)
