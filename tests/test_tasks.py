"""Scores are compared within a task."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optuna
import pytest
from toys import Auditor, Forever

import jaxrl as rl
from jaxrl import api
from jaxrl.registry import names
from jaxrl.study import tasks
from jaxrl.study.configuration import Configuration
from jaxrl.study.space import SearchSpace

BRIEF = {"seeds": 4, "steps": 1, "evaluation_episodes": 1}


@pytest.mark.parametrize(
    ("env", "axes", "numbers"),
    [
        ("4x3", {"epsilon": [0.1, 0.2], "slip": [0, 0.2]}, [0, 1, 0, 1]),
        ("4x3", {"env.discount": [0.9, 1], "time_limit": [5, 9]}, [0, 1, 0, 1]),
        ("shaped:4x3", {"scale": [0, 1], "discount": [0.9, 1], "potential": [np.zeros(11)]}, [0] * 4),
        (
            "4x3",
            {"env": ["4x3", "cliff", "shaped:4x3", rl.env("4x3", discount=0.5), rl.env("4x3", slip=0)]},
            [0, 1, 0, 0, 2],
        ),
        ("4x3", {"env": ["4x3", "shaped:4x3"], "slip": [0, 0.1]}, [0, 1, 0, 1]),
        ("4x3", {"exits": [{(4, 3): 1}, {(4, 3): 2}, {(4, 3): 1}]}, [0, 1, 0]),
        ("4x3", {"exploration": ["softmax"], "temperature": [1, 2]}, [0, 0]),
        ("rooms-program", {"discount": [0.9, 0.99], "slip": [0, 0.2]}, [0, 1, 0, 1]),
    ],
)
def test_what_sets_a_task(env, axes, numbers):
    base = Configuration(rl.agent("q-learning"), names.environment(env))
    assert tasks.find(base, api.with_objects_for_names(SearchSpace.of(axes))).numbers.tolist() == numbers


@rl.struct
class Menu(Forever):
    """Three actions. The last pays by far the most in the first task, and the middle one does well in both."""

    second: int = 0
    action_space = rl.Discrete(3)

    def step(self, key, state, action):
        return state, jnp.array([[0, 900, 1000], [-0.01, -0.02, -0.09]])[self.second, action], True


def test_each_task_has_its_best_and_the_settings_are_chosen_across_them(tmp_path, jaxrl):
    rl.sweep(Auditor(), Menu(), {"second": [0, 1], "action": [0, 1, 2]}, **BRIEF, out=tmp_path)
    study = rl.load(tmp_path)
    assert study.table().best.tolist() == study.table().tied.tolist() == [False, False, True, True, False, False]
    assert study.best().settings == {"second": 0, "action": 1} and study.best_return()[0] == 900
    assert [study.best(second=second).settings["action"] for second in (0, 1)] == [2, 0]
    assert study.best_return(second=1)[0] == pytest.approx(-0.01)
    held_out = [row["held_out_return"] for row in json.loads(jaxrl(f"report {tmp_path} --json"))]
    assert held_out == [None, None, 1000, pytest.approx(-0.01), None, None]
    with pytest.raises(rl.InputError, match="No configuration has"):
        study.best(second=7)


def test_settings_that_never_met_the_same_task_are_not_compared():
    study = rl.sweep(Auditor(), Menu(), rl.paired({"second": [0, 1], "action": [0, 1]}), **BRIEF)
    with pytest.raises(rl.InputError, match="Name a task by its second"):
        study.best()


@rl.struct
class Lucky(Auditor):
    """It takes one action for good, drawn by its seed, whatever its setting."""

    setting: float = 0.0

    def init(self, key, env):
        return jax.random.randint(jax.random.fold_in(key, (1e6 * self.setting).astype(int)), (), 0, 3)

    def update(self, key, state, step):
        return state

    def policy(self, state, obs):
        return state


def test_a_searchs_winner_is_scored_on_seeds_that_it_never_saw(tmp_path):
    found = rl.search(
        Lucky(), Menu(), {"setting": rl.Range(0, 1)}, trials=32, **BRIEF | {"seeds": [7, 3, 2**32 - 1, 1]}
    )
    found.save(tmp_path)
    study = rl.load(tmp_path)
    assert len(set(study.fresh_runs.seeds.tolist()) - {7, 3, 2**32 - 1, 1}) == 64
    again = (
        rl.sweep(Lucky(**study.best().settings), Menu(), **BRIEF | {"seeds": study.fresh_runs.seeds}).table().iloc[0]
    )
    assert study.best_return() == (again["return"], again.return_low, again.return_high)
    assert again.return_high < 900 <= study.table()["return"].max()


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
@pytest.mark.parametrize(
    "sampler", [optuna.samplers.BruteForceSampler, lambda: optuna.samplers.GridSampler({"action": [0, 1, 2]})]
)
def test_a_search_ends_when_its_sampler_has_no_more_points(sampler):
    found = rl.search(Auditor(), Menu(), {"action": [0, 1, 2]}, trials=9, batch=1, sampler=sampler(), **BRIEF)
    assert sorted(found.table().action) == [0, 1, 2] and found.best_return()[0] == 1000
