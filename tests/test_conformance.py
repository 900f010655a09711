"""One table of checks over every built-in agent and environment."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import CARD, needs_kernels
from toy_games import Nim
from toys import Bandit, Counter, Forever, Steered, UpperConfidence

import jaxrl as rl
from jaxrl.core import fields, keys, paths
from jaxrl.core.batches import Batch
from jaxrl.core.structs import as_arrays, fingerprint
from jaxrl.engine import backends, chunks, loop
from jaxrl.kernels import xla
from jaxrl.study.configuration import Configuration, experiments

SOON = rl.schedules.Ramp(1, 0.2, 2000)
SMALL_OFF_POLICY = {"width": 8, "depth": 1, "capacity": 200, "batch_size": 8, "gradient_clip": 0.1}
SMALL_SELF_PLAY = {"environments": 4, "rollout": 4, "minibatches": 2}
CASES = {
    "td": (rl.agent("td"), rl.env("4x3")),
    "td linear": (rl.agent("td", approximator="linear", learning_rate=0.01), rl.env("4x3")),
    "q-learning": (rl.agent("q-learning"), rl.env("4x3")),
    "q-learning ramp": (rl.agent("q-learning", learning_rate="ramp", duration=20), rl.env("4x3")),
    "td traces": (rl.agent("td", trace_decay=0.8), rl.env("cliff", slip=0.2)),
    "direct": (rl.agent("direct"), rl.env("random-walk")),
    "direct linear": (rl.agent("direct", approximator="linear"), rl.env("4x3")),
    "adp": (rl.agent("adp"), rl.env("4x3")),
    "active-adp": (rl.agent("active-adp"), rl.env("4x3")),
    "bayes": (rl.agent("bayes", prior_scale=2), rl.env("4x3")),
    "double q-learning": (rl.agent("q-learning", double=True, exploration="optimistic"), rl.env("shaped:4x3")),
    "q-learning tiles": (rl.agent("q-learning", approximator="tiles", tilings=2, tiles=2), rl.env("cartpole")),
    "sarsa": (rl.agent("sarsa", exploration="glie"), rl.env("4x3")),
    "n-step sarsa": (rl.agent("sarsa", lookahead=3, epsilon=rl.schedules.Ramp(1, 0.1, 2000)), rl.env("4x3")),
    "sarsa traces tiles": (
        rl.agent("sarsa", trace_decay=0.9, tiles=9, approximator="tiles", tilings=4),
        rl.env("mountain-car", time_limit=12),
    ),
    "differential q-learning traces": (
        rl.agent("q-learning", trace_decay=0.8, average_rate=0.1, exploration="ucb"),
        rl.env("forest", discount=1),
    ),
    "dyna-q+": (rl.agent("dyna-q", planning_steps=3, bonus=0.01, most_discount=0.9), rl.env("4x3")),
    "prioritised sweeping": (rl.agent("dyna-q", planning_steps=2, prioritised=True, threshold=0.01), rl.env("4x3")),
    "expected sarsa": (rl.agent("sarsa", expected=True, exploration="softmax"), rl.env("cartpole")),
    "actor-critic": (rl.agent("actor-critic", learning_rate=0.03, critic_rate=0.06), rl.env("cartpole")),
    "reinforce": (rl.agent("reinforce"), rl.env("cartpole")),
    "reinforce table": (rl.agent("reinforce"), rl.env("4x3")),
    "reinforce mlp": (rl.agent("reinforce", approximator="mlp", width=4, depth=1), rl.env("hover")),
    "dqn": (rl.agent("dqn", width=8, capacity=200, batch_size=8, lookahead=2, gradient_clip=0.1), rl.env("cartpole")),
    "ppo": (
        rl.agent("ppo", width=8, rollout=16, clip=0.01, gradient_clip=0.1, normalise_observations=True),
        rl.env("hover"),
    ),
    "dqn prioritised quantiles": (
        rl.agent(
            "dqn",
            epsilon=SOON,
            quantiles=3,
            prioritised=True,
            priority_exponent=0.5,
            importance_exponent=0.5,
            **SMALL_OFF_POLICY,
        ),
        rl.env("cartpole"),
    ),
    "pqn gru": (
        rl.agent("pqn", approximator="gru", epsilon=SOON, width=8, rollout=4, gradient_clip=0.1),
        rl.env("cartpole"),
    ),
    "sac": (rl.agent("sac", **SMALL_OFF_POLICY), rl.env("pendulum")),
    "td3": (rl.agent("td3", **SMALL_OFF_POLICY), rl.env("hover")),
    "pegasus": (rl.agent("pegasus", directions=2, scenarios=2, horizon=30), rl.env("hover")),
    "td-gammon": (rl.agent("td-gammon", width=8, epsilon=0.2, **SMALL_SELF_PLAY), rl.env("tic-tac-toe")),
    "samuel": (rl.agent("samuel", depth=2, **SMALL_SELF_PLAY), rl.env(Nim)),
    "alphazero": (
        rl.agent("alphazero", width=8, depth=1, simulations=3, batch_size=8, capacity=64, **SMALL_SELF_PLAY),
        rl.env("tic-tac-toe"),
    ),
    "cfr": (rl.agent("cfr"), rl.env("kuhn")),
    "q-learning self-play": (rl.agent("q-learning"), rl.env("leduc")),
    "random": (rl.agent("random"), rl.env("cartpole")),
    "a partial program": (rl.agent("q-learning"), rl.env("rooms-program")),
    "the user's own": (UpperConfidence(), Bandit()),
}
SEARCHING = "td-gammon", "samuel", "alphazero"
FUSED = [name for name in CASES if name.split()[0] not in ("dqn", "ppo", "pqn", "sac", "td3", "cfr", *SEARCHING)]
QUICK = {"learning_rate": rl.schedules.Ramp(2e-2, 0, 30_000), "target_rate": 0.2}
BOOTSTRAPPING = {
    "td": rl.agent("td", policy="random"),
    "td traces": rl.agent("td", policy="random", trace_decay=0.7),
    "direct": rl.agent("direct", policy="random", learning_rate=0.05),
    "td traces mlp": rl.agent("td", policy="random", trace_decay=0.7, approximator="mlp", width=16),
    "direct mlp": rl.agent("direct", policy="random", learning_rate=0.02, approximator="mlp", width=16),
    "actor-critic mlp": rl.agent("actor-critic", critic_rate=0.02, approximator="mlp", width=16),
    "adp": rl.agent("adp", policy="random"),
    "active-adp": rl.agent("active-adp"),
    "bayes": rl.agent("bayes"),
    "q-learning": rl.agent("q-learning"),
    "double q-learning": rl.agent("q-learning", double=True, learning_rate=0.1),
    "sarsa": rl.agent("sarsa"),
    "expected double sarsa": rl.agent("sarsa", expected=True, double=True, learning_rate=0.1),
    "n-step td": rl.agent("td", policy="random", lookahead=3),
    "off-policy td": rl.agent("td", policy=lambda obs: 0, behaviour="random"),
    "n-step sarsa": rl.agent("sarsa", lookahead=8),
    "sarsa traces": rl.agent("sarsa", trace_decay=0.7),
    "n-step q-learning": rl.agent("q-learning", lookahead=3),
    "q-learning traces": rl.agent("q-learning", trace_decay=0.7, exploration="ucb"),
    "dyna-q": rl.agent("dyna-q"),
    "prioritised sweeping": rl.agent("dyna-q", prioritised=True),
    "actor-critic": rl.agent("actor-critic"),
    "reinforce": rl.agent("reinforce", baseline_rate=0.01),
    "dqn": rl.agent("dqn", width=16, batch_size=32, target_period=100, lookahead=2, learning_rate=3e-3),
    "ppo": rl.agent("ppo", width=16, rollout=16, learning_rate=3e-3),
    "prioritised dqn": rl.agent(
        "dqn", width=16, batch_size=32, target_period=100, learning_rate=3e-3, prioritised=True, capacity=1000
    ),
    "pqn": rl.agent("pqn", width=16, environments=4, rollout=8, learning_rate=rl.schedules.Ramp(1e-2, 0, 30_000)),
    # With any more temperature, Q would include the value of entropy.
    "sac": rl.agent("sac", width=16, depth=1, batch_size=32, environments=10, initial_temperature=1e-6, **QUICK),
    "td3": rl.agent("td3", width=16, depth=1, batch_size=32, environments=10, **QUICK),
}
ENVIRONMENTS = [*rl.envs.NAMES, "shaped:4x3", "shaped:cartpole"]
FIXED = {name: rl.at_step(rl.draw(jax.random.key(0), name), 0) for name in ENVIRONMENTS}
FINITE = [name for name, env in FIXED.items() if env.has_mdp and jax.eval_shape(env.mdp).instant is None]
each_case = pytest.mark.parametrize("name", CASES)


def experiment_of(agent, env):
    (experiment,) = experiments([Configuration(agent, env)])
    return experiment


def batch(name, runs):
    return batch_of(*CASES[name], runs)


def batch_of(agent, env, runs):
    alike = Batch.of([experiment_of(agent, env)]).take(np.zeros(runs, int))
    setups = chunks.training_setups(alike, chunks.run_words(np.arange(runs, dtype=np.uint32))[0], None)
    return setups, chunks.start(setups)


def suited(env, name):
    return Steered(env) if name in ("sac", "td3") else env


def test_the_table_covers_everything():
    assert {type(agent) for agent, _ in CASES.values()} >= {type(rl.agent(name)) for name in rl.agents.NAMES}


def updates(name):
    """About 30 steps."""
    return max(30 // experiment_of(*CASES[name]).agent.collection.steps_per_update, 2)


def runs(name):
    """More than one block of a GPU's threads, unless the emulator would take long over the step's loops."""
    return (
        67
        if name in ("active-adp", "bayes", "pegasus", "a partial program", "prioritised sweeping", "sarsa traces tiles")
        else 131
    )


@functools.cache
def under_vmap(name):
    return jax.jit(backends.advancing(xla.repeat))(*batch(name, runs(name)), updates(name))


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.slow
def test_back_ends_agree(repeat, name):
    actual = jax.jit(backends.advancing(repeat))(*batch(name, runs(name)), updates(name))
    same = [
        np.isclose(first, second, rtol=1e-3, atol=1e-4).reshape(runs(name), -1).all(axis=1)
        for first, second in zip(jax.tree.leaves(actual), jax.tree.leaves(under_vmap(name)), strict=True)
    ]
    # A different rounding can break a tie differently, after which that run goes its own way.
    assert np.all(same, axis=0).mean() > 0.95
    assert np.all(actual.clock.low == updates(name))


@needs_kernels
def test_a_million_runs_lower_in_chunks_that_fit_4_gb():
    from jaxrl.engine import devices
    from jaxrl.kernels import gpu

    shapes = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(
            (devices._ACCELERATOR_RUNS, *leaf.shape[1:]), jax.dtypes.canonicalize_dtype(leaf.dtype)
        ),
        batch("q-learning", 1),
    )
    lowered = (
        jax.jit(backends.advancing(functools.partial(gpu.repeat_whole, CARD)))
        .trace(*shapes, 1)
        .lower(lowering_platforms=("cuda",))
    )
    assert lowered.as_text().count("stablehlo.custom_call @mosaic_gpu") == 1
    # Arguments, their transposes, results and theirs.
    assert 4 * sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes)) < 2**30


@each_case
@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.slow
def test_types_do_not_change_in_a_step(name, x64):
    with jax.enable_x64(x64):
        agent, env, _ = experiment_of(*CASES[name])
        setup = as_arrays(loop.Setup(agent, env, keys.run_words(jax.random.key(0))))
        first = jax.eval_shape(loop.start, setup)
        assert jax.eval_shape(loop.step, setup, first) == first


def changed(spec, value):
    """Another allowed value of a numeric field."""
    domain = fields.declaration(spec).domain
    domain = getattr(domain, "number", domain)
    if spec.name == "time_limit":
        return 3
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return max(value // 2, int(max(domain.low, 0))) if value > 1 else value + 1
    candidates = (value * 0.02 if spec.name.endswith("_limit") else value * 0.5, value + 0.25)
    return next(other for other in candidates if other != value and domain.low <= other <= domain.high)


def variations(tree, static=False):
    for path, spec, value in paths.walk(tree):
        if isinstance(value, int | float) and fields.is_static(spec) == static:
            yield ".".join(path), paths.assign(tree, path, changed(spec, value))


@each_case
@pytest.mark.slow
def test_every_agent_field_matters_and_no_value_recompiles(name, compilations):
    agent, env = CASES[name]

    def learned(agent, seed=0, steps=3000):
        run = rl.train(jax.random.key(seed), agent, env, steps=steps)
        assert not run.diverged
        return fingerprint(jax.device_get((run.state, run.returns)))

    usual = learned(agent)
    compilations.clear()
    assert learned(agent) == usual
    # CFR draws no random numbers.
    assert (learned(agent, seed=1) == usual) == (name == "cfr")
    assert learned(agent, steps=4500) != usual
    for field, other in variations(agent):
        assert learned(other) != usual, field
    assert not compilations


@pytest.mark.parametrize("name", ENVIRONMENTS)
@pytest.mark.slow
def test_every_environment_field_matters_and_no_value_recompiles(name, compilations):
    def learned(env):
        run = rl.train(jax.random.key(0), "actor-critic", env, steps=3000)
        return fingerprint(jax.device_get((run.state, run.returns)))

    env = rl.at_step(rl.env(name), 0)
    usual = learned(env)
    compilations.clear()
    for field, other in variations(env):
        assert learned(other) != usual, field
    assert not compilations


@pytest.mark.parametrize("name", BOOTSTRAPPING)
@pytest.mark.slow
def test_a_time_limit_is_not_termination(name):
    agent = BOOTSTRAPPING[name]
    run = rl.train(jax.random.key(0), agent, suited(Forever(), name), steps=30_000)
    assert run.policy.utility(0) == pytest.approx(10, abs=0.1)
    np.testing.assert_array_equal(run.returns, 5)


@pytest.mark.parametrize("name", BOOTSTRAPPING)
@pytest.mark.slow
def test_learning_does_not_cross_a_reset(name):
    agent = BOOTSTRAPPING[name]
    run = rl.train(jax.random.key(0), agent, suited(Counter(), name), steps=30_000)
    np.testing.assert_allclose(run.policy.utility(np.arange(4)), [1.875, 1.75, 1.5, 1], atol=0.02)


@pytest.mark.parametrize("name", FINITE)
@pytest.mark.slow
def test_the_simulator_follows_the_model(name):
    env, draws = FIXED[name], 2000
    mdp, many = jax.device_get(env.mdp()), jax.random.split(jax.random.key(0), draws)
    np.testing.assert_allclose(
        np.bincount(jax.vmap(env.reset)(many), minlength=len(mdp.start)) / draws, mdp.start, atol=0.05
    )
    step = jax.jit(jax.vmap(env.step, (0, None, None)))
    pairs = np.argwhere(mdp.available)
    for state, action in pairs[:: 1 + len(pairs) // 100]:
        outcome, chances = (
            jax.device_get(step(many, jnp.int32(state), jnp.int32(action))),
            mdp.probabilities[state, action],
        )
        expected = np.bincount(mdp.successors[state, action], chances, len(mdp.start))
        assert chances.sum() == pytest.approx(1)
        np.testing.assert_allclose(np.bincount(outcome.state, minlength=len(mdp.start)) / draws, expected, atol=0.05)
        for sampled, exact in (outcome.reward, mdp.rewards), (outcome.terminated, mdp.terminated):
            assert sampled.mean() == pytest.approx(
                chances @ exact[state, action], abs=1e-5 + 0.1 * float(sampled.std())
            )


@pytest.mark.parametrize(
    "thing",
    [*map(rl.agent, rl.agents.NAMES), *map(rl.env, rl.envs.NAMES), *(rules() for rules in rl.games.NAMES.values())],
    ids=lambda thing: type(thing).__name__,
)
def test_every_field_is_declared_and_refuses_nan(thing):
    for spec in (spec for spec in dataclasses.fields(thing) if spec.repr):
        assert fields.declaration(spec).meaning
        with pytest.raises(rl.InputError, match=spec.name):
            dataclasses.replace(thing, **{spec.name: float("nan")})


def smallest_counts(agent):
    for path, spec, value in paths.walk(agent):
        domain = fields.declaration(spec).domain
        if isinstance(domain, fields.Number) and domain.whole and value != domain.low:
            yield ".".join(path), int(domain.low)


SMALLEST = [
    *(
        (name, {field: value})
        for name in ("active-adp", "bayes", "dyna-q", "dqn", "ppo", "pqn", "pegasus")
        for field, value in smallest_counts(rl.agent(name))
    ),
    ("ppo", {"rollout": 8, "environments": 1, "minibatches": 8}),
    ("ppo", {"rollout": 1, "environments": 1, "minibatches": 1}),
]


@pytest.mark.parametrize(("name", "settings"), SMALLEST, ids=str)
@pytest.mark.slow
def test_a_two_armed_choice_is_learned_at_each_smallest_count(name, settings):
    choice = rl.envs.Tabular.from_rows(0, [0, 1], 1, 1, [0, 1], time_limit=2)
    keys = jax.random.split(jax.random.key(0), 4)
    agent = rl.agent(name, **settings)
    if settings == {"capacity": 1}:
        with pytest.raises(rl.InputError, match="capacity"):
            rl.train(keys[0], agent, choice, steps=100)
        return
    actions = jax.vmap(lambda key: rl.train(key, agent, choice, steps=20_000).policy(jnp.zeros((), int)))(keys)
    assert actions.tolist() == [1] * 4


@rl.struct
class Lever:
    """The two-armed choice with a continuous action, which pays as far as it is pushed."""

    discount = 1.0
    time_limit = 1
    observation_space = rl.Discrete(1)
    action_space = rl.Box(-1, 1, shape=1)

    def reset(self, key):
        return 0

    def step(self, key, state, action):
        return state, action[0], True

    def observe(self, state):
        return state


@pytest.mark.parametrize(
    ("name", "field", "value"), [(name, *each) for name in ("sac", "td3") for each in smallest_counts(rl.agent(name))]
)
@pytest.mark.slow
def test_a_lever_is_pushed_at_each_smallest_count(name, field, value, request):
    keys = jax.random.split(jax.random.key(0), 4)
    # A lone ReLU unit can be off for every action, which leaves a critic flat.
    activation = "tanh" if field == "approximator.width" else "relu"
    agent = rl.agent(rl.agent(name, activation=activation, batch_size=16, warm_up=200), **{field: value})
    if (name, field) == ("td3", "capacity"):
        with pytest.raises(rl.InputError, match="capacity"):
            rl.train(keys[0], agent, Lever, steps=100)
        return
    if (name, field) == ("td3", "approximator.width"):
        request.applymarker(pytest.mark.xfail(reason="critics of one unit can keep the wrong slope", strict=False))
    actions = jax.vmap(lambda key: rl.train(key, agent, Lever, steps=3000).policy(jnp.zeros((), int)))(keys)
    assert np.all(actions > 0.2)
