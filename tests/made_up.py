"""Studies with scores that a test chooses, for which nothing is trained or compiled."""

import numpy as np

import jaxrl as rl
from jaxrl import api
from jaxrl.engine.budget import Budget
from jaxrl.engine.results import RunOptions
from jaxrl.study import tasks
from jaxrl.study.configuration import Configuration
from jaxrl.study.plan import Plan
from jaxrl.study.space import SearchSpace

REPORTS = 4


def made_up(returns, axes=None, agent="q-learning", env="4x3", steps=100, metrics=(), curves=None, **finals):
    """`returns` are [configuration, seed], with NaN for a run that diverged. By default each curve is flat."""
    returns = np.array(returns, float)
    configs, seeds = returns.shape
    space = SearchSpace.of(axes)
    options = RunOptions(range(seeds), Budget.of(steps, None, REPORTS))
    base = Configuration(rl.agent(agent), rl.env(env))
    plan = Plan(base, api.with_objects_for_names(space), space.labelled(), options)
    usual_finals = {
        "return": returns,
        "steps": np.full(returns.shape, steps),
        "diverged_at": np.where(np.isnan(returns), steps, -1),
        "finished": np.ones(returns.shape, bool),
    }
    return rl.Study(
        plan,
        curves={"online_return": returns[..., None].repeat(REPORTS, axis=2)} | (curves or {}),
        finals=usual_finals | finals,
        backends=[("xla", "made up")] * configs,
        places=np.zeros((configs, 2), int),
        learned=[],
        tasks=tasks.find(base, plan.space),
        bounds=np.tile([-np.inf, np.inf], (configs, 1)),
        metrics=metrics,
    )
