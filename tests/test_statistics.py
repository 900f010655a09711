import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from toys import Forever

import jaxrl as rl
from jaxrl.study import curves, selection, statistics


@pytest.mark.parametrize("count", [1, 4, 7, 40])
def test_estimates_against_scipy(count):
    scores = np.random.default_rng(0).normal(size=(3, count))
    np.testing.assert_allclose(statistics.interval(scores)[0], scores.mean(axis=1))
    np.testing.assert_allclose(statistics.interval(scores, "median")[0], np.median(scores, axis=1))
    np.testing.assert_allclose(statistics.interval(scores, "iqm")[0], stats.trim_mean(scores, 0.25, axis=1))
    assert np.isnan(statistics.interval(scores)[1]).all() == (count == 1)


@pytest.mark.parametrize("count", [3, 8, 16, 64, 5000])
@pytest.mark.parametrize("statistic", statistics.STATISTICS)
@pytest.mark.parametrize("source", [stats.norm(), stats.gamma(4)], ids=["normal", "skewed"])
@pytest.mark.slow
def test_intervals_cover_92_to_98_percent(source, statistic, count):
    population = source.ppf((np.arange(40_000) + 0.5) / 40_000)
    truth = {"mean": source.mean(), "median": source.median(), "iqm": stats.trim_mean(population, 0.25)}[statistic]
    _, low, high = statistics.interval(source.rvs((4000 if count < 100 else 1000, count), random_state=0), statistic)
    assert 0.92 <= np.mean((low <= truth) & (truth <= high)) <= 0.98


def winners_return(scores):
    rows = np.arange(len(scores))
    comparison = selection.Comparison.within_task(scores, np.zeros(scores.shape, bool), rows)
    return comparison.winner(), *comparison.winners_return(scores, np.tile(statistics.UNBOUNDED, (len(scores), 1)))


def coverage(truth, low, high):
    """Of the intervals that are given."""
    return np.mean(((low <= truth) & (truth <= high))[np.isfinite(low)])


def test_the_winners_held_out_score_is_unbiased_and_its_row_is_not():
    studies = np.random.default_rng(0).normal(size=(500, 20, 10))
    assert abs(np.mean([winners_return(scores)[1] for scores in studies])) < 0.06
    assert studies.mean(axis=2).max(axis=1).mean() > 0.5


def test_a_clear_winner_gets_its_rows_interval():
    scores = np.random.default_rng(0).gamma(2, size=(3, 11)) + np.array([[0], [50], [0]])
    np.testing.assert_allclose(winners_return(scores)[1:], np.array(statistics.interval(scores))[:, 1])


@pytest.mark.parametrize("seeds", [8, 16, 64])
@pytest.mark.parametrize(("rows", "spread"), [(2, 1), (32, 0), (32, 2)])
@pytest.mark.slow
def test_the_winners_interval_covers_its_true_mean(seeds, rows, spread):
    rng = np.random.default_rng(0)
    means = spread * rng.normal(size=(600, rows)) / seeds**0.5
    winner, _, low, high = np.array([winners_return(rng.normal(each[:, None], 1, (rows, seeds))) for each in means]).T
    assert 0.92 <= coverage(means[np.arange(600), winner.astype(int)], low, high) <= 0.98


@pytest.mark.parametrize("seeds", [8, 16, 64])
@pytest.mark.parametrize("rate", [0.5, 0.8, 0.95])
@pytest.mark.slow
def test_intervals_cover_a_rate_of_success(seeds, rate):
    rng = np.random.default_rng(0)
    _, low, high = statistics.interval(1.0 * (rng.random((4000, seeds)) < rate))
    assert coverage(rate, low, high) >= 0.9 and np.nanmin(low) >= 0 and np.nanmax(high) <= 1
    _, _, low, high = np.array(list(map(winners_return, 1.0 * (rng.random((300, 8, seeds)) < rate)))).T
    assert coverage(rate, low, high) >= 0.9 and np.nanmax(high) <= 1


def test_successes_and_failures_get_the_exact_binomial_interval():
    _, low, high = statistics.interval(np.array([[5.0] * 7 + [-5] * 3]))
    np.testing.assert_allclose([low[0], high[0]], 10 * np.array(stats.binomtest(7, 10).proportion_ci()) - 5)


def test_ties_with_the_best():
    def tied(scores):
        none = np.zeros(len(scores), int)
        return selection.best_and_tied(scores, scores.mean(axis=1), none, none)[1]

    rng = np.random.default_rng(0)
    assert np.mean([tied(scores)[0] for scores in rng.normal(size=(500, 10, 16))]) >= 0.93
    assert tied(rng.normal(size=(3, 64)) + np.array([[0], [0], [-2]])).tolist() == [True, True, False]
    assert tied(np.array([[0.3] * 4, [0.1 + 0.2] * 4])).all()


def test_seeds_that_all_agree_get_no_interval_and_the_table_says_so(jaxrl):
    row = rl.sweep("td", "4x3", seeds=4, steps=10).table().iloc[0]
    assert row.seeds_agree and np.isnan([row.return_low, row.return_high]).all()
    assert "all seeds agree" in jaxrl("sweep td 4x3 --seeds 4 --steps 10")


@pytest.mark.slow
def test_no_interval_or_band_passes_what_is_possible():
    lake = rl.sweep("q-learning", "gymnasium:FrozenLake-v1", {"epsilon": [0.3, 1]}, seeds=3, steps=20_000)
    # The best that can be done in 100 steps, by a policy that knows the time.
    np.testing.assert_allclose(lake.bounds, [[0, 0.7441902878]] * 2, atol=1e-9)
    assert lake.table().return_high.max() == lake.bounds[0, 1] and lake.table().return_low.min() >= 0
    pole = rl.sweep("reinforce", rl.env("cartpole", time_limit=40), seeds=3, steps=4000)
    for study, least, most in (lake, 0, 1), (pole, 1, 40):
        _, low, high = curves.summarised(study, "online_return", np.arange(1))
        assert least <= np.nanmin(low) and np.nanmax(high) <= most
    assert np.nanmax(high) == 40
    assert statistics.interval(np.array([[500.0] * 9 + [499, 100]]))[2] <= 500


def test_every_point_of_a_curve_rests_on_all_the_seeds():
    study = rl.sweep("random", Forever(), seeds=2, steps=50, reports=5)
    study.curves["online_return"][0] = [[1, 2, 3, np.nan, 5], [np.nan, np.nan, 30, 40, np.nan]]
    assert study.plot().get_lines()[0].get_xydata().tolist() == [[30, 16.5], [40, 21.5], [50, 22.5]]
    study = dataclasses.replace(study, finals=study.finals | {"diverged_at": np.array([[-1, 50]])})
    assert study.plot().get_lines()[0].get_ydata()[-1] == (5 + 1) / 2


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
    assert sound["return"] < shaky["return"] < survivors - 0.1
    pair = selection.best_and_tied(study.scores, study.summary["return"], study.summary["diverged"], np.zeros(2, int))
    assert pair[0].tolist() == [True, False]
    assert study.chance_of_beating({"risk": 0}, {"risk": 0.002}) == pytest.approx(shaky.diverged / 64)
