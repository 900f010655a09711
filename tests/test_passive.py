"""Passive learners against the textbook's trials and exact limits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl as rl

TRIALS = [
    "(1,1) (1,2) (1,3) (1,2) (1,3) (2,3) (3,3) (4,3)".split(),
    "(1,1) (1,2) (1,3) (2,3) (3,3) (3,2) (3,3) (4,3)".split(),
    "(1,1) (1,2) (1,3) (2,3) (3,3) (3,2) (4,2)".split(),
]
VISITED = "(1,1) (1,2) (1,3) (2,3) (3,3) (3,2)".split()


def estimates(agent, trials=TRIALS, env="4x3"):
    learned = rl.learn(agent, env, trials)
    return [learned.utility(state) for state in VISITED]


@pytest.mark.parametrize(
    ("agent", "expected"),
    [
        ("direct", [0.32 / 3, 0.33, 0.37, 0.76 / 3, 0.47, -0.02]),
        ("adp", [0.32 / 3, 0.44 / 3, 0.56 / 3, 0.76 / 3, 0.88 / 3, -1.12 / 3]),
        ("td", [-0.123007125, -0.116976153, 0.856828587, 0.927537231, -0.052000705, -0.984638538]),
    ],
)
def test_the_books_three_trials(agent, expected):
    np.testing.assert_allclose(estimates(agent), expected, atol=1e-6)


@pytest.mark.parametrize("approximator", ["table", "linear"])
def test_traces_span_td_and_direct_estimation(approximator):
    def of(name, **fields):
        return estimates(
            rl.agent(name, learning_rate=0.03, approximator=approximator, **fields), env=rl.env("4x3", discount=0.9)
        )

    np.testing.assert_allclose(of("td", trace_decay=0), of("td"), atol=1e-6)
    np.testing.assert_allclose(of("td", trace_decay=1), of("direct"), atol=1e-6)


@pytest.mark.parametrize(("rate", "weights"), [(0.1, [0.46, 0.16, 0.06]), (0.25, [0.4, 0.1, 0.0])])
def test_the_widrow_hoff_example(rate, weights):
    agent = rl.agent("direct", approximator="linear", weights=[0.5, 0.2, 0.1], learning_rate=rate)
    trial = {"episode": [0], "state": ["(1,1)"], "next_state": ["(1,2)"], "reward": [0.4], "terminated": [True]}
    np.testing.assert_allclose(rl.learn(agent, "4x3", trial).learned.u.function.weights[:, 0], weights, atol=1e-6)


@pytest.mark.parametrize(("agent", "expected"), [("direct", 0.027), ("adp", 0.025), ("td", 0.050)])
@pytest.mark.slow
def test_the_error_after_100_trials(agent, expected):
    data = rl.sweep(agent, "4x3", seeds=4000, episodes=100, reports=2, watch=["(1,1)"]).data
    assert np.sqrt(np.mean((data["utility (1,1)"].sel(episode=100) - 0.745308) ** 2)) == pytest.approx(
        expected, rel=0.15
    )


@pytest.mark.parametrize(
    ("agent", "limit"), [("direct", [0.62499, 0.03426, 0.06985]), ("td", [0.64458, 0.03905, 0.06168])]
)
@pytest.mark.slow
def test_linear_limits(agent, limit):
    linear = rl.agent(agent, approximator="linear", learning_rate=2e-4)
    study = rl.sweep(linear, "4x3", seeds=32, steps=1_500_000)
    weights = [study.run(seed=seed).state.u.function.weights[:, 0] for seed in range(32)]
    np.testing.assert_allclose(np.mean(weights, axis=0), limit, atol=3e-3)


@pytest.mark.slow
def test_the_random_walk():
    assert rl.solve("random-walk").values[1:6] == pytest.approx(np.arange(1, 6) / 6)
    assert rl.sweep("direct", "random-walk", seeds=8, steps=100_000).table().rms_error[0] < 0.01


@pytest.mark.slow
def test_bairds_example_grows_and_is_flagged_when_it_overflows():
    # Each episode starts anywhere and is cut short after one step to the last state: the off-policy weighting.
    env = rl.envs.Tabular.from_rows(range(7), 0, 6, 1, 0, start_probabilities=[1 / 7] * 7, discount=0.99, time_limit=1)
    features = np.column_stack([np.diag([2] * 6 + [1]), [1] * 6 + [2]])
    linear = rl.approximators.Linear(lambda obs: jnp.asarray(features)[obs], [1] * 6 + [10, 1])
    agent = rl.agents.TD(learning_rate=1e-3, approximator=linear)
    runs = jax.vmap(lambda key: rl.train(key, agent, env, steps=10_000))(jax.random.split(jax.random.key(0), 64))
    np.testing.assert_allclose(
        runs.state.u.function.weights.mean(axis=0)[:, 0], [114.43] * 6 + [6.85, 335.0], rtol=0.02
    )
    data = rl.sweep(agent, env, {"learning_rate": 0.01}, seeds=2, steps=100_000).data
    assert not runs.diverged.any() and data.diverged.all() and (data.diverged_at > 20_000).all()


def test_learning_from_a_file(jaxrl, tmp_path):
    rows = [f"{episode},{state}" for episode, states in enumerate(TRIALS) for state in states]
    (tmp_path / "trials.csv").write_text("\n".join(["episode,state", *rows]))
    assert "0.106667" in jaxrl(f"learn direct 4x3 {tmp_path}/trials.csv")
    assert "needs to know the actions" in jaxrl(f"learn q-learning 4x3 {tmp_path}/trials.csv", status=2)
    assert "its own actions" in jaxrl(f"learn sarsa 4x3 {tmp_path}/trials.csv", status=2)
