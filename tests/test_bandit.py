"""The bandit, and the check of a model whose rewards are means."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxrl as rl
from jaxrl.checker.models import check_model
from jaxrl.checker.random_play import play_at_random
from jaxrl.core import changes
from jaxrl.interface.adapters import as_environment

SAMPLE_MEANS = rl.agent("q-learning", halving=1)


@pytest.mark.slow
def test_the_books_testbed():
    """Figure 2.2 ends at about 1.0 and 35% for greedy choice, and at about 1.4 and 80% for ε = 0.1."""
    data = rl.sweep(SAMPLE_MEANS, "bandit", {"epsilon": [0, 0.1]}, seeds=2000, steps=1000, reports=100).data
    last = data.isel(step=-1).mean("seed")
    np.testing.assert_allclose(last.online_return, [1.02, 1.37], atol=0.06)
    np.testing.assert_allclose(last.optimal_action, [0.35, 0.8], atol=0.04)
    # The expected maximum of ten standard normal numbers.
    best_means = data["return"] + data.policy_loss.isel(step=-1)
    np.testing.assert_allclose(best_means.mean("seed"), 1.5388, atol=0.04)
    # A greedy run that keeps to one arm throughout a window has that arm's loss as its regret.
    greedy = data.sel(epsilon=0).isel(step=slice(50, None))
    assert np.isclose(greedy.regret, greedy.policy_loss, atol=1e-5).mean() > 0.99


def test_given_means_with_a_tie():
    bandit = rl.env("bandit", means=[0.7, 0.1, 0.7], rewards="bernoulli")
    pull = jax.jit(jax.vmap(lambda seed: bandit.step(jax.random.key(seed), 0, seed % 3)))
    pulls = jax.device_get(pull(np.arange(9000)))
    assert bandit.action_space.size == 3 and set(pulls.reward.tolist()) == {0, 1}
    np.testing.assert_allclose(pulls.reward.reshape(-1, 3).mean(axis=0), bandit.means, atol=0.03)
    np.testing.assert_allclose(pulls.metrics["regret"][:3], [0, 0.6, 0], atol=1e-6)
    assert pulls.metrics["optimal_action"][:3].tolist() == [True, False, True]


@pytest.mark.slow
def test_drift_is_a_random_walk_across_episodes_and_scores_follow_it():
    study = rl.sweep("random", rl.env("bandit", spread=0, drift=0.01), seeds=40, steps=400, reports=2)
    means = np.array([study.run(seed=seed).env.means for seed in range(40)])
    assert stats.kstest(means.ravel(), stats.norm(0, 0.01 * 400**0.5).cdf).pvalue > 0.001
    assert len(np.unique(means)) == means.size
    first = study.run()
    assert first.score == pytest.approx(first.env.means.mean(), abs=1e-6)
    assert study.curves["policy_loss"][0, 0, -1] == pytest.approx(first.env.means.max() - first.score, abs=1e-6)


def test_bernoulli_means_are_uniform_and_stay_so():
    bandit = jax.jit(rl.draw)(jax.random.key(0), rl.env("bandit", arms=5000, rewards="bernoulli", drift=0.7))
    (moved,) = jax.device_get(jax.jit(changes.drifted_values)(jax.random.key(1), bandit, {})).values()
    assert np.mean(moved != bandit.means) > 0.99 and 0 <= moved.min() < moved.max() <= 1
    assert min(stats.kstest(means, "uniform").pvalue for means in (bandit.means, moved)) > 0.001


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"means": [1, 2], "arms": 3}, "means has 2 numbers"),
        ({"means": [[1, 2]]}, "means must be a list"),
        ({"means": [0.5, 2], "rewards": "bernoulli"}, "from 0 to 1"),
        ({"offset": 0.2, "rewards": "bernoulli"}, "from 0 to 1"),
        ({"noise": 2, "rewards": "bernoulli"}, "noise has no meaning"),
    ],
)
def test_bad_bandits_are_refused(settings, message):
    with pytest.raises(rl.InputError, match=message):
        rl.env("bandit", **settings)


@rl.struct
class Misdescribed(rl.envs.Bandit):
    error: float = 0.0

    def mdp(self):
        model = super().mdp()
        return dataclasses.replace(model, rewards=model.rewards.at[0, 1].add(self.error))


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"means": [0, 1, 2]}, 0.05),
        ({"means": [0, 1, 2], "noise": 0}, 0.001),
        ({"means": [1, 1e-6], "rewards": "bernoulli"}, 0.01),
    ],
    ids=["normal", "no noise", "rare"],
)
@pytest.mark.slow
def test_the_check_accepts_noise_and_catches_a_wrong_mean(settings, error):
    right, wrong = (as_environment(Misdescribed(**settings, error=each)) for each in (0, error))
    steps = play_at_random(right).transition
    check_model(right, steps)
    with pytest.raises(rl.InputError, match=r"by 1 .* mdp\(\) rules out"):
        check_model(wrong, steps)


@pytest.mark.slow
def test_the_books_parameter_study_peaks_where_it_does():
    def mean_reward(name, **settings):
        data = rl.sweep(rl.agent(name, **settings), "bandit", seeds=2000, steps=1000, reports=1).data
        return data.online_return.mean().item()

    assert mean_reward("q-learning", halving=1, epsilon=1 / 16) == pytest.approx(1.32, abs=0.04)
    assert mean_reward("q-learning", halving=1, exploration="ucb") == pytest.approx(1.48, abs=0.04)


@pytest.mark.slow
def test_bayes_has_about_the_regret_of_beta_bernoulli_thompson_sampling():
    rng = np.random.default_rng(0)
    means = np.array([0.2, 0.4, 0.5, 0.7])
    runs = np.arange(500)
    wins, losses = np.ones((2, len(runs), len(means)))
    for _ in range(1000):
        arms = rng.beta(wins, losses).argmax(axis=1)
        has_won = rng.random(len(runs)) < means[arms]
        wins[runs, arms] += has_won
        losses[runs, arms] += ~has_won
    exact = np.mean((wins + losses - 2) @ (means.max() - means))
    bandit = rl.env("bandit", rewards="bernoulli", means=means)
    data = rl.sweep("bayes", bandit, seeds=500, steps=1000, reports=1).data
    assert 0.5 * exact < 1000 * data.regret.mean() < 2 * exact


def test_the_means_may_switch_at_a_step():
    bandit = rl.env("bandit", noise=0, means=lambda steps: jnp.where(steps < 4, jnp.array([1.0, 0]), 5.0))
    data = rl.sweep(rl.agent("td", policy=[0]), bandit, seeds=1, steps=6, reports=6).data
    assert data.online_return.values.ravel().tolist() == [1, 1, 1, 1, 5, 5]


def test_a_schedule_that_only_the_draw_would_read_is_refused():
    with pytest.raises(rl.InputError, match="offset is read only"):
        rl.sweep("q-learning", rl.env("bandit", offset="step(0, 10, 5)", noise="ramp"), seeds=1, steps=10)
