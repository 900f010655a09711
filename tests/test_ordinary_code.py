"""Whatever runs in plain JAX and Python runs here, with the same meaning."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import Forever, UpperConfidence

import jaxrl as rl
from jaxrl.core import keys

ARGUMENTS = {
    "ball": (2,), "beta": (2.0, 3.0), "binomial": (9, 0.3), "categorical": (np.zeros(3),), "chisquare": (3.0,),
    "choice": (5,), "dirichlet": (np.ones(2),), "double_sided_maxwell": (0.0, 1.0), "f": (9.0, 9.0), "gamma": (2.0,),
    "generalized_normal": (3.0,), "geometric": (0.3,), "loggamma": (2.0,), "multinomial": (5, np.array([0.3, 0.7])),
    "multivariate_normal": (np.zeros(2), np.eye(2)), "orthogonal": (2,), "pareto": (5.0,), "permutation": (4,),
    "poisson": (3.0,), "randint": ((), 0, 5), "rayleigh": (1.0,), "t": (5.0,), "triangular": (0.0, 1.0, 3.0),
    "truncated_normal": (-1.0, 2.0), "wald": (1.0,), "weibull_min": (1.0, 2.0),
}  # fmt: skip
SAMPLERS = [
    name
    for name, function in inspect.getmembers(jax.random, callable)
    if next(iter(inspect.signature(function).parameters), None) == "key" and name not in ("clone", "fold_in", "split")
]


def paying(reward):
    return rl.struct(type("Paying", (Forever,), {"step": lambda self, key, state, action: (state, reward(key), True)}))


def draws(key, names):
    samples = (getattr(jax.random, name)(key, *ARGUMENTS.get(name, ())) for name in names)
    return jnp.stack([jnp.tanh(jnp.ravel(sample)[0] / 3.0) for sample in samples])


@pytest.mark.parametrize(
    "names", [[name for name in SAMPLERS if name != "poisson"], ["poisson"]], ids=["ours", "JAX's"]
)
@pytest.mark.slow
def test_every_sampler_draws_from_its_distribution(names):
    @rl.struct
    class Drawing(UpperConfidence):
        def init(self, key, env):
            return draws(key, names)

        def act(self, key, state, obs):
            return 0

        def update(self, key, state, step):
            return state + draws(key, names)

        def policy(self, state, obs):
            return 0

    assert len(SAMPLERS) > 30
    found = rl.sweep(Drawing(), Forever(), seeds=1, steps=1999, backend="xla").best().state / 2000
    expected = jax.jit(jax.vmap(lambda key: draws(key, names)))(jax.random.split(jax.random.key(0), 2000))
    np.testing.assert_array_less(np.abs(found - expected.mean(axis=0)), 6 * expected.std(axis=0) / 2000**0.5 + 1e-4)


@pytest.mark.parametrize(
    "agent", ["q-learning", rl.agent("ppo", width=4, rollout=4), rl.agent("pegasus", horizon=2, scenarios=4)]
)
@pytest.mark.slow
def test_an_environment_may_draw_poisson_numbers_under_any_agent(agent):
    env = paying(lambda key: jax.random.poisson(key, 3.0))
    assert rl.sweep(agent, env, seeds=8, steps=128, evaluation_episodes=64).table()["return"][0] == pytest.approx(
        3, abs=0.3
    )


@rl.struct
class Keeping(Forever):
    """It keeps a key as JAX's own two words."""

    def reset(self, key):
        return jax.random.key_data(key)

    def step(self, key, state, action):
        later, now = jax.random.split(jax.random.wrap_key_data(state))
        return jax.random.key_data(later), jax.random.uniform(now), False

    def observe(self, state):
        return 0


@pytest.mark.slow
def test_code_that_takes_only_jaxs_default_keys():
    assert rl.sweep("random", Keeping(), seeds=16, steps=9).table()["return"][0] == pytest.approx(2.5, abs=0.15)
    assert rl.check_env(Keeping()).startswith("It passes")


def test_keys_are_converted_only_where_they_must_be():
    assert rl.train(jax.random.key(0), "random", paying(keys_are_ours), steps=1).returns[0] == 1


def keys_are_ours(key):
    return float(keys.is_ours(key.dtype))


def test_a_fault_in_the_fast_path_falls_back(monkeypatch):
    monkeypatch.setattr("jaxrl.kernels.program.Interpreter", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="ZeroDivisionError"):
        assert rl.sweep("random", paying(lambda key: 3.0), seeds=1, steps=1).table()["return"][0] == 3


def test_a_method_may_be_called_check():
    @rl.struct
    class Board:
        def check(self, state):
            return state

    assert Board().check(3) == 3
