"""Whatever ranks a study, everything that names a winner follows it."""

import dataclasses
import functools
import json

import numpy as np
import pytest
from made_up import made_up
from scipy import stats
from test_tasks import BRIEF, Menu
from toys import Auditor, Forever

import jaxrl as rl
from jaxrl.bridges import optuna_search
from jaxrl.cli import output
from jaxrl.study import objectives
from jaxrl.study.configuration import Configuration, experiments

COST = rl.Metric("cost", better="lower")
RATES = {"learning_rate": [0.1, 0.2, 0.3]}


@pytest.fixture
def study():
    """The first has the best return, the second learns soonest, and the third earns most and costs least."""
    noise = np.random.default_rng(0).normal(0, 0.01, (3, 8, 4))
    evaluation = np.array([[0, 0, 0, 1.2], [1, 1, 1, 1], [0, 0, 1, 1]])[:, None] + noise
    cost = np.array([[0, 0, 0, 3], [2, 2, 2, 2], [9, 9, 9, 1]])[:, None] + noise
    curves = {"evaluation_return": evaluation, "cost": cost}
    rates = np.array([[1], [2], [3]]) + noise[..., 0]
    return made_up(evaluation[..., -1], RATES, metrics=(COST,), curves=curves, reward_rate=rates)


@pytest.mark.parametrize(
    ("name", "order", "values"),
    [
        ("return", [0], lambda data: data["return"]),
        ("area", [1, 2, 0], lambda data: data.evaluation_return.mean("step")),
        ("reward_rate", [2, 1, 0], lambda data: data.reward_rate),
        ("cost", [2, 1, 0], lambda data: data.cost.isel(step=-1)),
        ("max:cost", [0, 1, 2], lambda data: data.cost.isel(step=-1)),
    ],
)
def test_the_winner_follows_the_objective(study, name, order, values):
    ranked = study.with_objective(name)
    table = ranked.table()
    expected = values(study.data).to_numpy()
    winner = order[0]
    np.testing.assert_allclose(table.objective, expected.mean(axis=1))
    half_widths = stats.t.ppf(0.975, 7) * stats.sem(expected, axis=1)
    np.testing.assert_allclose(table.objective_high - table.objective_low, 2 * half_widths, rtol=0.25)
    assert ranked.ranking[: len(order)].tolist() == order
    assert np.flatnonzero(table.best).tolist() == np.flatnonzero(table.tied).tolist() == [winner]
    assert ranked.best_objective()[0] == pytest.approx(expected[winner].mean())
    assert ranked.best_return()[0] == pytest.approx(study.data["return"][winner].mean())
    settings = [{"learning_rate": RATES["learning_rate"][row]} for row in (winner, winner - 1)]
    assert ranked.chance_of_beating(*settings) == 1
    assert table["return"].equals(study.table()["return"]) and "objective" not in study.table()


def test_the_command_line_and_the_notebook_show_the_objective(study, capsys):
    shares = np.array([[0] * 8, [0, 1] * 4, [1] * 8])
    ranked = dataclasses.replace(study, finals=study.finals | {"truncated_episodes": shares}).with_objective("area")
    output.show_study(ranked, as_json=True)
    rows = json.loads(capsys.readouterr().out)
    assert rows[1]["objective_low"] < rows[1]["objective"] == pytest.approx(rows[1]["held_out_objective"])
    assert [row["truncated_episodes"] for row in rows] == [0, 0.5, 1]
    output.show_study(ranked, as_json=False)
    for text in capsys.readouterr().out, ranked._repr_html_():
        assert "Ranked by area" in text and "the best has area" in text and "truncated_episodes" in text


@pytest.mark.parametrize("fault", ["diverged", "unfinished", "infinite"])
def test_a_run_that_failed_or_did_not_finish_never_wins(study, fault):
    if fault == "diverged":
        study.finals["diverged_at"][2, 0] = 50
    elif fault == "unfinished":
        study.finals["finished"][2] = False
    else:
        study.curves["cost"][2, 0, -1] = np.inf
    ranked = study.with_objective("cost")
    assert ranked.table().best.tolist() == [False, True, False] and ranked.comparison({}).winner() == 1
    if fault != "unfinished":
        costs = study.curves["cost"][2]
        stand_in = np.inf if fault == "infinite" else costs[:, :3].max()
        assert ranked.table().objective[2] == pytest.approx((costs[1:, -1].sum() + stand_in) / 8)


def test_the_best_run_is_the_best_by_the_objective_that_did_not_diverge():
    trained = rl.sweep(Auditor(), Menu(), {"second": [0, 1], "action": [0, 1, 2]}, **BRIEF)
    rates = np.tile([[5.0, 9, 7, 6], [1, 1, 1, 1], [2, 2, 2, 2]], (2, 1))
    finals = {"reward_rate": rates, "diverged_at": np.tile([-1, 1, -1, -1], (6, 1))}
    ranked = dataclasses.replace(trained, finals=trained.finals | finals).with_objective("reward_rate")
    assert (ranked.best().settings["action"], ranked.best().seed) == (0, 2)
    assert ranked.with_objective("min:reward_rate").best(second=1).settings == {"second": 1, "action": 1}


def test_a_search_follows_the_objective():
    def sweep(space, **options):
        trained = rl.sweep(Auditor(), Menu(), space, **BRIEF | options)
        rates = {"reward_rate": trained.finals["return"] + 1}
        return dataclasses.replace(trained, finals=trained.finals | rates).with_objective("min:reward_rate")

    found = optuna_search.search(sweep, {"action": [0, 1, 2]}, 20, 1, None)
    assert found.best().settings == {"action": 0} and (found.table().action[10:] == 0).mean() > 0.5
    assert (found.best_objective()[0], found.best_return()[0]) == (1, 0)
    assert np.isnan(found.with_objective("return").best_return()).all()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("aera", "Did you mean 'area'"),
        ("episode_length", "max:episode_length or min:episode_length"),
        (3, "is a name"),
        ("area", "did not record evaluation_return. Runs saved by earlier releases"),
        ("reward_rate", "did not record reward_rate"),
        ("policy_loss", "did not record policy_loss"),
    ],
)
def test_an_objective_that_a_study_lacks_is_refused(name, message):
    with pytest.raises(rl.InputError, match=message):
        made_up([[1, 2]]).with_objective(name)


def test_a_name_is_checked_before_training(compilations):
    check = functools.partial(objectives.check, experiments=experiments([Configuration(rl.agent("dqn"), Forever())]))
    for name in "area", "loss", "min:mean_q":
        check(name)
    for name, message in ("lose", "Did you mean 'loss'"), ("mean_q", "higher or lower"), ("policy_loss", "a model"):
        with pytest.raises(rl.InputError, match=message):
            check(name)
    assert not compilations


def test_a_row_with_an_infinite_loss_does_not_show_a_finite_one():
    losses = np.zeros((3, 8, 4))
    losses[0, 1:, -1] = np.inf
    losses[2] = 1
    study = made_up(np.ones((3, 8)), RATES, curves={"policy_loss": losses}).with_objective("policy_loss")
    table = study.table()
    assert table.objective.tolist() == [np.inf, 0, 1] and np.isnan(table.objective_low[0])
    assert table.best.tolist() == table.tied.tolist() == [False, True, False]
    assert study.best_objective(learning_rate=0.1)[0] == np.inf
    with pytest.raises(rl.InputError, match="infinite policy_loss"):
        rl.benchmark(made_up(np.ones((1, 8)), curves={"policy_loss": losses[:1]}), objective="policy_loss")


def test_a_count_can_be_the_objective():
    episodes = np.arange(3)[:, None, None] + np.zeros((3, 2, 4), np.int32)
    study = made_up(np.ones((3, 2)), RATES, curves={"episodes": episodes})
    assert study.with_objective("max:episodes").table().objective.tolist() == [0, 1, 2]


def test_a_benchmark_follows_the_direction_and_says_when_areas_are_of_different_reports():
    studies = [made_up([[value, value + 0.1]], agent=name) for name, value in (("q-learning", 0.1), ("sarsa", 0.5))]
    first, second = rl.benchmark(studies, objective="min:return").table()["mean"]
    assert first > second
    studies = [rl.sweep(name, "4x3", seeds=2, steps=40, reports=n) for name, n in (("q-learning", 2), ("sarsa", 4))]
    assert "40 steps in 2 reports and 40 steps in 4" in " ".join(rl.benchmark(studies, objective="area").notes)
