"""What an agent or an environment may declare, and what is never taken for a declaration."""

import ast
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from prototypes.recurrent_ppo import Recall
from toys import Bandit, Counter, Remembers, UpperConfidence

import jaxrl as rl

KEY = jax.random.key(0)
SOURCE = Path(rl.__file__).parent


@pytest.mark.parametrize("collection", [rl.SingleSteps(), rl.Rollouts(3, 2)], ids=["steps", "rollouts"])
def test_memory_lasts_an_episode_and_extras_reach_the_update(collection):
    run = rl.train(KEY, Remembers(collection), Recall, steps=600)
    assert run.state == 0 and run.returns.tolist() == [1] * 20


@pytest.mark.slow
def test_memory_is_used_in_evaluation_in_a_saved_policy_and_in_rollouts(tmp_path):
    rl.sweep(Remembers, Recall, seeds=2, steps=20, evaluation_episodes=50, out=tmp_path)
    study = rl.load(tmp_path)
    assert study.data["return"].values.tolist() == [1, 1]
    policy = study.run().policy
    _, memory = policy.step([[1, 0], [-1, 0]], None)
    assert policy.step(np.zeros((2, 2)), memory)[0].tolist() == [1, 0]
    with pytest.raises(rl.InputError, match=r"policy\.step"):
        policy([1, 0])
    assert rl.rollout(Recall, policy, episodes=30).reward.sum() == 30


@rl.struct
class Alternates(rl.Agent):
    def init(self, key, env):
        return ()

    def initial_memory(self, state):
        return 0

    def policy(self, state, obs):
        return rl.Decision(obs.memory, 1 - obs.memory)

    def update(self, key, state, step):
        return state


def test_a_policy_with_memory_is_not_scored_as_a_table():
    env = rl.envs.Tabular.from_rows(0, [0, 1], 0, 1, [0, 1], time_limit=10, discount=0.9)
    study = rl.sweep(Alternates, env, seeds=1, steps=20)
    assert study.run().score == 5 and "policy_loss" not in study.data


@rl.struct
class Reporter(rl.Agent):
    """Gives the number of each update, from 1, to be summed up in each way."""

    metrics = (*(rl.Metric(way, over_steps=way) for way in ("mean", "sum", "last")), rl.Metric("rare"))

    def init(self, key, env):
        return 0

    def policy(self, state, obs):
        return 0

    def update(self, key, state, step):
        number = state + 1
        rare = jnp.select([number == 6, number == 9, number == 10], [7.0, jnp.inf, 1], jnp.nan)
        return rl.Update(number, {"mean": number, "sum": number, "last": number, "rare": rare})


@rl.struct
class Measured(Counter):
    metrics = (rl.Metric("height"),)

    def step(self, key, state, action):
        return rl.Outcome(*super().step(key, state, action), metrics={"height": state})


def test_metrics_by_hand(tmp_path):
    expected = {
        "mean": [2.5, 6.5, 10.5],
        "sum": [10, 26, 42],
        "last": [4, 8, 12],
        "rare": [np.nan, 7, np.inf],
        "height": [0.75, 1, 1.25],
    }
    env = Measured(end=3)
    run = rl.train(KEY, Reporter, env, steps=12, reports=3)
    rl.sweep([Reporter(), "random"], env, seeds=1, steps=12, reports=3, out=tmp_path)
    study = rl.load(tmp_path)
    for name, values in expected.items():
        np.testing.assert_array_equal(run.metrics[name], values)
        np.testing.assert_array_equal(study.data[name][0, 0], values)
    assert study.data["sum"][1].isnull().all() and not study.data.diverged.any()
    assert study.metric("last") == Reporter.metrics[2]


def test_metrics_stand_still_while_a_run_waits_for_others():
    data = rl.sweep(Reporter, Counter, {"end": [2, 5]}, seeds=1, episodes=2, reports=2).data
    assert data["last"].squeeze().values.tolist() == [[2, 4], [5, 10]]
    assert data["sum"].squeeze().values.tolist() == [[3, 7], [15, 40]]


def test_a_metric_must_be_declared_and_given():
    @rl.struct
    class Undeclared(Reporter):
        metrics = ()

    @rl.struct
    class WithoutBase(UpperConfidence):
        metrics = Reporter.metrics

    with pytest.raises(rl.InputError, match=r"gave the metrics \['last', .* declares \[\]"):
        rl.train(KEY, Undeclared, Counter, steps=8)
    with pytest.raises(rl.InputError, match=r"must inherit from jaxrl\.Agent"):
        rl.train(KEY, WithoutBase, Counter, steps=8)


def with_fields(base, names):
    namespace = {"__annotations__": dict.fromkeys(names, float)} | dict.fromkeys(names, 1.0)
    return rl.struct(type("WithFields", (base,), namespace))


def test_no_ordinary_name_is_taken_for_a_capability():
    former = ["prepare", "measures", "passive", "offline", "off_policy", "trial", "counted", "check"]
    agent_names = {name for name in vars(rl.Agent) if name[0] != "_"} - {"init", "act", "update", "policy"}
    env_names = {name for name in vars(rl.Environment) if name[0] != "_"} - {"reset", "step", "observe"}
    agent = with_fields(UpperConfidence, [*former, *agent_names, "collects"])
    env = with_fields(Bandit, [*former, *env_names, "env", "agent"])
    plain, named = (rl.sweep(*pair, seeds=2, steps=200) for pair in [(UpperConfidence, Bandit), (agent, env)])
    assert named.data.equals(plain.data)


def test_a_subclass_may_not_hide_a_member_of_the_contract():
    with pytest.raises(rl.InputError, match=r"hides Agent\.resume"):
        rl.train(KEY, with_fields(Reporter, ["resume"]), Counter, steps=8)


def source_trees():
    return {path.relative_to(SOURCE).as_posix(): ast.parse(path.read_text("utf-8")) for path in SOURCE.rglob("*.py")}


def test_no_agent_or_environment_is_typed_as_any():
    untyped = {
        path
        for path, tree in source_trees().items()
        for node in ast.walk(tree)
        if isinstance(node, ast.arg) and node.arg.split("_")[-1] in ("agent", "env") and node.annotation
        if ast.unparse(node.annotation) == "Any"
    }
    assert {path for path in untyped if not path.startswith(("cli/", "registry/"))} == set()


TYPED_AGENT = """
import jax
import jaxrl as rl

class Simple:
    def init(self, key: jax.Array, env: rl.SimpleEnvironment) -> int: return 0
    def act(self, ARGUMENTS) -> jax.Array: return key
    def update(self, key: jax.Array, state: int, step: rl.Transition) -> int: return state
    def policy(self, state: int, obs: rl.Observation) -> jax.Array: return jax.numpy.zeros(())

class Full(rl.Agent[int]):
    def init(self, key: jax.Array, env: rl.Environment) -> int: return 0
    def act(self, ARGUMENTS) -> jax.Array: return key
    def update(self, key: jax.Array, state: int, step: rl.Transition) -> int: return state
    def policy(self, state: int, obs: rl.Observation) -> jax.Array: return jax.numpy.zeros(())

rl.train(jax.random.key(0), Simple(), "4x3", steps=1)
"""


@pytest.mark.slow
def test_mypy_rejects_an_act_with_the_wrong_signature(tmp_path):
    pytest.importorskip("mypy")
    for name, arguments in ("right", "key: jax.Array, state: int, obs: rl.Observation"), ("wrong", "key: jax.Array"):
        (tmp_path / f"{name}.py").write_text(TYPED_AGENT.replace("ARGUMENTS", arguments))
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "right.py", tmp_path / "wrong.py"]
    output = subprocess.run(command, cwd=SOURCE.parent, capture_output=True, text=True).stdout
    errors = [line for line in output.splitlines() if ": error:" in line]
    assert [line.split()[-1] for line in errors] == ["[override]", "[arg-type]"], output
    assert all("wrong.py" in line for line in errors)
