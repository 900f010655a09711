import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from toys import Forever

import jaxrl as rl
from jaxrl.study import statistics


@pytest.mark.parametrize("count", [1, 4, 7, 40])
def test_estimates_against_scipy(count):
    scores = np.random.default_rng(0).normal(size=(3, count))
    np.testing.assert_allclose(statistics.interval(scores)[0], scores.mean(axis=1))
    np.testing.assert_allclose(statistics.interval(scores, "median")[0], np.median(scores, axis=1))
    np.testing.assert_allclose(
        statistics.interval(scores, "iqm")[0], stats.trim_mean(scores.repeat(4, axis=1), 0.25, axis=1)
    )
    assert np.isnan(statistics.interval(scores)[1]).all() == (count == 1)


@pytest.mark.parametrize("count", [3, 8, 16, 64, 5000])
@pytest.mark.parametrize("statistic", statistics.STATISTICS)
@pytest.mark.parametrize("source", [stats.norm(), stats.gamma(4)], ids=["normal", "skewed"])
def test_intervals_cover_92_to_98_percent(source, statistic, count):
    population = source.ppf((np.arange(40_000) + 0.5) / 40_000)
    truth = {"mean": source.mean(), "median": source.median(), "iqm": stats.trim_mean(population, 0.25)}[statistic]
    _, low, high = statistics.interval(source.rvs((4000 if count < 100 else 1000, count), random_state=0), statistic)
    assert 0.92 <= np.mean((low <= truth) & (truth <= high)) <= 0.98


def test_the_winners_held_out_score_is_unbiased_and_its_row_is_not():
    studies, sound = np.random.default_rng(0).normal(size=(500, 20, 10)), np.zeros((20, 10), bool)
    assert abs(np.mean([statistics.held_out(scores, sound).mean() for scores in studies])) < 0.06
    assert studies.mean(axis=2).max(axis=1).mean() > 0.5


def test_ties_with_the_best():
    rng = np.random.default_rng(0)
    tied = [statistics.tied_with(scores, scores.mean(axis=1).argmax())[0] for scores in rng.normal(size=(500, 10, 16))]
    assert np.mean(tied) >= 0.93
    assert statistics.tied_with(rng.normal(size=(3, 64)) + np.array([[0], [0], [-2]]), 0).tolist() == [
        True,
        True,
        False,
    ]


def test_the_chance_of_beating_is_mann_and_whitneys():
    first, second = np.array([1, 2, 2, 5.0]), np.array([0, 2, 3.0])
    assert statistics.chance_of_beating(first, second) == pytest.approx(
        stats.mannwhitneyu(first, second).statistic / 12
    )


def test_diverged_runs_count_against_their_configuration():
    @rl.struct
    class Risky(Forever):
        risk: float = 0.0

        def step(self, key, state, action):
            luck = jax.random.uniform(key)
            return state, jnp.where(luck < self.risk, jnp.nan, luck + 1000 * self.risk), False

    study = rl.sweep("random", Risky(), {"risk": [0, 0.002]}, seeds=64, steps=200)
    (sound, shaky), survivors = study.table().iloc, study.data["return"].sel(risk=0.002).mean()
    assert sound.diverged == 0 < shaky.diverged < 64 == shaky.runs
    assert sound["return"] < shaky["return"] < survivors - 0.1 and sound.best
    assert study.chance_of_beating({"risk": 0}, {"risk": 0.002}) == pytest.approx(shaky.diverged / 64)
