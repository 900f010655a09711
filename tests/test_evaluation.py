"""Evaluation in another environment, and what an environment draws once for a run."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl as rl


@rl.struct
class Arms:
    shift: float = 0.0
    means: jax.Array = rl.fields.drawn(lambda env, key: jax.random.normal(key, (5,)))
    discount: float = 0.0
    time_limit: int = 1

    observation_space = rl.Discrete(1)
    action_space = rl.Discrete(5)

    def reset(self, key):
        return 0

    def step(self, key, state, action):
        return state, self.means[action] + self.shift, True

    def observe(self, state):
        return state


@rl.struct
class ModelledArms(Arms):
    def mdp(self):
        shape = 1, 5, 1
        rewards = (self.means + self.shift).reshape(shape)
        return rl.MDP(
            jnp.zeros(shape, int), jnp.ones(shape), rewards, jnp.ones(shape, bool), jnp.ones(1), self.discount
        )


@pytest.mark.parametrize("env", [Arms(), ModelledArms()], ids=["played", "exact"])
@pytest.mark.slow
def test_each_run_draws_once_and_is_scored_on_its_draw(env, tmp_path):
    agent = rl.agent("q-learning", epsilon=1.0)
    rl.sweep(agent, env, {"evaluation_env.shift": [0, 10]}, seeds=3, steps=200, chunk=4, out=tmp_path)
    study = rl.load(tmp_path)
    means = np.array([rl.draw(jax.random.key(seed), env).means for seed in range(3)])
    assert len(np.unique(means)) == 15
    np.testing.assert_allclose(study.data["return"], [means.max(axis=1), means.max(axis=1) + 10], rtol=1e-6)
    run = study.run({"evaluation_env.shift": 10}, seed=2)
    np.testing.assert_array_equal([run.env.means, run.evaluation_env.means], [means[2]] * 2)
    alone = rl.train(jax.random.key(2), agent, env, steps=200)
    np.testing.assert_allclose(alone.state.estimate(0), means[2], rtol=1e-6)


def test_an_environment_that_draws_is_not_one_problem():
    with pytest.raises(rl.InputError, match="draws means afresh"):
        rl.solve(ModelledArms)
    assert rl.solve(ModelledArms, {"means": [[0.0, 1, 2, 3, 4], [7.0, 0, 0, 0, 0]]}).start_value.tolist() == [4, 7]
    with pytest.raises(rl.InputError, match="another problem"):
        rl.train(jax.random.key(1), "random", Arms, steps=1, start_from=())


def test_the_evaluation_environment_scores_and_does_not_train():
    options = {"seeds": 2, "steps": 5000}
    calm, slippery = rl.env("4x3", slip=0, time_limit=10_000), rl.env("4x3", slip=0.4, time_limit=10_000)
    alone = rl.sweep("q-learning", calm, **options)
    study = rl.sweep("q-learning", calm, evaluation_env=slippery, **options)
    np.testing.assert_array_equal(study.data.online_return.squeeze(), alone.data.online_return)
    value = rl.evaluate(slippery, alone.run().policy).start_value
    assert study.run().score == pytest.approx(value, abs=1e-4) and value < alone.run().score - 0.1
    assert study.run().evaluate().start_value == pytest.approx(value)
    assert study.curves["policy_loss"][0, 0, -1] == pytest.approx(rl.solve(slippery).start_value - value, abs=1e-5)


@pytest.mark.slow
def test_the_task_is_that_of_the_evaluation(jaxrl, tmp_path):
    rows = json.loads(jaxrl("sweep q-learning 4x3 slip=0,0.2 evaluation_env.slip=0.1,0.3 --seeds 2 --steps 500 --json"))
    best = [row["evaluation_env.slip"] for row in rows if row["best"]]
    assert sorted(best) == [0.1, 0.3]
    (tmp_path / "map.txt").write_text(". . . +5\n. # . -1\nS . . .\n")
    (tmp_path / "study.toml").write_text(
        'agent = "q-learning"\nenv = "4x3"\nevaluation_env = "map.txt"\nseeds = 2\nsteps = 5000\n'
    )
    assert json.loads(jaxrl(f"sweep {tmp_path / 'study.toml'} --json"))[0]["return"] > 3


def test_an_evaluation_environment_needs_the_same_spaces():
    with pytest.raises(rl.InputError, match="same observations"):
        rl.sweep("q-learning", "4x3", evaluation_env="cliff", seeds=1, steps=10)


def test_a_search_is_scored_in_its_evaluation_environment():
    ranges = {"epsilon": rl.Range(0.5, 1)}
    arms = Arms(means=[0.0, 1, 2, 3, 4])
    study = rl.search("q-learning", arms, ranges, trials=2, seeds=2, steps=200, evaluation_env=rl.env(arms, shift=10))
    assert study.best_return()[0] == 14
