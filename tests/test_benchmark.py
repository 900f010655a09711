"""Agents compared over several tasks."""

import dataclasses

import numpy as np
import pytest
from made_up import made_up
from scipy import stats
from toys import Forever

import jaxrl as rl
from jaxrl.study import aggregates
from jaxrl.study.results import FreshRuns

SLIPS = [0, 0.1, 0.2]
UNIT = {f"4x3, slip={slip}": (0, 1) for slip in SLIPS}
# [task, run]
FIRST = np.array(
    [
        [1.2, 0.3, 0.8, 0.7, 0.1, 0.2, 0.3, 1.0, 0.4, 0.5],
        [0.9, 0.7, 0.8, 1.3, 1.0, 1.3, 0.4, 0.5, 0.6, 0.5],
        [1.2, 0.6, 0.6, 0.4, 1.4, 1.0, 0.9, 0.1, 0.1, 0.6],
    ]
)
SECOND = np.array(
    [
        [0.4, 0.4, 0.2, 0.5, 0.4, 0.7, 0.8, 0.8, 0.5, 0.7],
        [0.5, 0.3, 0.6, 0.5, 0.5, 0.6, 0.4, 0.5, 0.5, 0.4],
        [0.3, 0.2, 0.6, 0.3, 0.2, 0.2, 0.4, 0.6, 0.2, 0.3],
    ]
)


def both_agents():
    return made_up(np.vstack([FIRST, SECOND]), {"agent": ["q-learning", "sarsa"], "slip": SLIPS})


def test_the_numbers_are_rliables():
    """From rliable 1.2.0, with 50,000 resamples for the aggregates, 10,000 for the profile and 4,000 for the last."""
    benchmark = rl.benchmark(both_agents(), references=UNIT)
    row = benchmark.table().iloc[0]
    names = ["iqm", "median", "mean", "optimality_gap"]
    np.testing.assert_allclose(row[names].tolist(), [0.65625, 0.69, 0.68, 0.36666667])
    np.testing.assert_allclose([row[f"{name}_low"] for name in names], [0.5125, 0.5, 0.5533, 0.2633], atol=0.011)
    np.testing.assert_allclose([row[f"{name}_high"] for name in names], [0.8188, 0.86, 0.81, 0.47], atol=0.011)

    profile = benchmark.profiles([1, 0.25, 0.5, 0.75]).query("agent == 'q-learning'")
    np.testing.assert_allclose(profile.share, [0.16666667, 0.86666667, 0.6, 0.4])
    # The ends move in steps of one run in 30.
    np.testing.assert_allclose(profile.low, [0.0333, 0.7333, 0.4333, 0.2333], atol=0.034)
    np.testing.assert_allclose(profile.high, [0.3, 0.9667, 0.7667, 0.5667], atol=0.034)

    ((agent, over, probability, *ends),) = benchmark.improvement().to_numpy()
    assert (agent, over, probability) == ("q-learning", "sarsa", pytest.approx(0.675))
    np.testing.assert_allclose(ends, [0.5367, 0.8067], atol=0.011)


def test_each_task_counts_equally_however_many_runs_it_has():
    few, many = np.arange(4.0), np.random.default_rng(0).normal(size=12)
    pooled = np.concatenate([few.repeat(3), many])
    assert aggregates.interquartile_mean([few, many]) == pytest.approx(stats.trim_mean(pooled, 0.25))
    assert aggregates.performance_profile([few, many], np.array([0.5]), 1, 0)[0] == pytest.approx(np.mean(pooled > 0.5))


def test_the_interval_of_very_many_runs_has_the_normal_width():
    runs = list(np.random.default_rng(0).normal(size=(2, 50_000)))
    _, low, high = aggregates.aggregates(runs, 500, 0)
    assert high[2] - low[2] == pytest.approx(2 * 1.96 / 100_000**0.5, rel=0.15)


def test_separate_studies_with_their_own_budgets_give_the_same_as_one():
    studies = [made_up(SECOND, {"slip": SLIPS}, agent="sarsa", steps=500)]
    for place in 2, 0, 1:
        studies.append(made_up(FIRST[[place]], env=rl.env("4x3", slip=SLIPS[place], discount=0.9), steps=500 - place))
    apart, whole = (rl.benchmark(each, references=UNIT, resamples=50) for each in (studies, both_agents()))
    assert apart.table()[::-1].reset_index(drop=True).equals(whole.table())
    assert "On 4x3, slip=0.1 the agents had different budgets: 500 steps and 499 steps." in apart.notes
    named = rl.benchmark({"theirs": studies[0], "ours": studies[1:]}, references=UNIT)
    assert named.agents == ["theirs", "ours"] and named.tasks == list(UNIT)


def test_settings_are_scored_on_seeds_that_did_not_choose_them():
    returns = np.random.default_rng(0).normal(size=(3, 50, 8))
    study = made_up(returns.reshape(-1, 8), {"slip": SLIPS, "epsilon": np.linspace(0, 1, 50)})
    each = rl.benchmark(study, references=UNIT, per_task=True)
    winners = returns[..., :4].mean(axis=2).argmax(axis=1)
    np.testing.assert_allclose(each.scores["q-learning"], returns[np.arange(3), winners, 4:])

    choosing = returns[..., :4]
    winner = np.argmax((choosing / np.ptp(choosing, axis=(1, 2), keepdims=True)).mean(axis=(0, 2)))
    once = rl.benchmark(study, references=UNIT)
    np.testing.assert_allclose(once.scores["q-learning"], returns[:, winner, 4:])
    assert set(once.task_table().settings) == {f"epsilon={winner / 49:.4g}"}
    assert "the best of 50, chosen across the tasks on the first 4 of the seeds, and scored on the rest" in repr(once)


def test_a_search_is_scored_on_its_fresh_seeds():
    search = made_up([[1, 1], [9, 9]], {"epsilon": [0.1, 0.2]})
    search = dataclasses.replace(search, fresh_runs=FreshRuns(1, np.array([2, 3, 4]), np.array([2.0, 4, 6])))
    assert rl.benchmark(search, references={"4x3": (0, 2)}).scores["q-learning"][0].tolist() == [1, 2, 3]


def test_references_come_from_all_the_models_or_from_none():
    def choice(rewards):
        return rl.envs.Tabular.from_rows(0, [0, 1, 2], 1, 1, rewards)

    studies = [made_up([[4, 7]], env=choice([0, 2, 10])), made_up([[-1, -3]], env=choice([-1, -2, -3]))]
    exact = rl.benchmark(studies)
    np.testing.assert_allclose(list(exact.references.by_task.values()), [[4, 10], [-2, -1]])
    np.testing.assert_allclose(exact.scores["q-learning"], [[0, 0.5], [1, -1]], atol=1e-12)
    for study, reason in (
        (made_up([[5, 5]], env=Forever()), "Forever has none"),
        (made_up([[5, 5]], env=choice([5, 5, 5])), "the random policy's return is all but optimal"),
    ):
        observed = rl.benchmark([*studies, study], resamples=10)
        np.testing.assert_allclose(observed.scores["q-learning"], [[0, 1], [1, 0], [1, 1]])
        assert "the worst and the best of these runs" in repr(observed) and reason in repr(observed)
        with pytest.raises(rl.InputError, match=reason):
            rl.benchmark([*studies, study], references="model")


def test_a_lower_cost_scores_higher_and_diverged_runs_are_kept():
    costs = np.array([[1.0, 3], [5, 9], [0, 0]])[..., None].repeat(4, axis=2)
    metrics = (rl.Metric("cost", better="lower"),)
    agents = {"agent": ["td", "sarsa", "dqn"]}
    study = made_up([[1, 1], [1, 1], [np.nan] * 2], agents, metrics=metrics, curves={"cost": costs})
    benchmark = rl.benchmark(study, objective="cost", resamples=10)
    np.testing.assert_allclose(list(benchmark.scores.values()), [[[1, 0.75]], [[0.5, 0]], [[0, 0]]])
    assert "2 runs diverged" in repr(benchmark)


@pytest.mark.parametrize(
    ("studies", "options", "message"),
    [
        (lambda: [both_agents(), made_up([[1, 2]], agent="td")], {}, "td has no runs on 4x3, slip=0; 4x3, slip=0.1,"),
        (lambda: [both_agents(), made_up([[1, 2]])], {}, "q-learning meets the task 4x3, slip=0.2 twice"),
        (lambda: made_up([[1], [2]], {"epsilon": [0, 1]}), {}, "a seed to choose and another to score"),
        (lambda: made_up([[1, 2]], finished=np.array([[True, False]])), {}, "needs finished studies"),
        (
            lambda: [made_up(np.eye(2), {"epsilon": [0, 1]}), made_up(np.eye(2), {"epsilon": [0, 0.5]}, env="cliff")],
            {},
            "per_task=True",
        ),
        (lambda: [], {}, "at least one study"),
        (lambda: [3], {}, "not of int"),
        (both_agents, {"references": {"4x3, slip=0": (0, 1)}}, "lacks the task '4x3, slip=0.1'"),
        (both_agents, {"references": dict.fromkeys(UNIT, (1, 0))}, "the second must be higher"),
        (both_agents, {"references": dict.fromkeys(UNIT, (0, np.inf))}, "two finite numbers"),
        (both_agents, {"references": "best"}, "references must be"),
        (both_agents, {"resamples": 0}, "resamples must be"),
    ],
)
def test_bad_input_is_refused(studies, options, message):
    with pytest.raises(rl.InputError, match=message):
        rl.benchmark(studies(), **options)


def shop(price):
    @rl.struct
    class Shop(Forever):
        discount: float = 0.5

        def step(self, key, state, action):
            return state, action * price, False

    return Shop


@pytest.mark.slow
def test_a_class_that_was_edited_between_two_studies_is_not_one_task(tmp_path):
    def sweep(agent, env, **options):
        return rl.sweep(agent, env, seeds=2, steps=20, reports=1, backend="xla", **options)

    first = sweep("random", shop(100.0), out=tmp_path)
    for discount in 0.9, 1:
        assert rl.benchmark({"a": first, "b": sweep("random", shop(100.0)(discount=discount))}).tasks == ["Shop"]
    edited = sweep("random", shop(1.0))
    for earlier in first, tmp_path:
        with pytest.raises(rl.InputError, match="code of Shop computed something else"):
            rl.benchmark({"a": earlier, "b": edited})


@pytest.mark.slow
def test_the_names_of_tasks_do_not_depend_on_their_order():
    small, large = (rl.envs.Tabular.from_rows(0, [0, 1], 1, 1, [0, reward], time_limit=2) for reward in (1, 50))
    forwards, backwards = (
        rl.benchmark(rl.sweep("random", envs, seeds=1, steps=20, reports=1, backend="xla"), references="runs")
        for envs in ([small, large], [large, small])
    )
    assert len(set(forwards.tasks)) == 2 and forwards.tasks == backwards.tasks[::-1]
