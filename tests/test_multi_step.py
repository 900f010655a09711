"""n-step returns and traces: by hand, and against their definitions written out in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from test_agents import KEY, after, seen, step
from toys import Counter, Forever

import jaxrl as rl
from jaxrl.agents.multi_step import Trace


def q_after(agent, steps):
    state = after(agent, steps)
    q = state.q if isinstance(agent, rl.agents.Sarsa) else state
    return np.asarray(q.estimate.function.weights)


def test_n_step_td_by_hand():
    agent = rl.agent("td", lookahead=2, learning_rate=0.5, initial_value=8)
    steps = [step(0, 0, 1, 1, discount=0.5), step(1, 0, 2, 2, discount=0.5), step(2, 0, 4, 3, ended=True)]
    utilities = [after(agent, steps[:count]).u.function.weights[:3, 0].tolist() for count in (1, 2, 3)]
    # The returns are 1 + 2/2 + 8/4, then 2 + 4/2, and 4.
    assert utilities == [[8, 8, 8], [6, 8, 8], [6, 6, 6]]


def test_n_step_sarsa_by_hand():
    agent = rl.agent("sarsa", lookahead=3, learning_rate=1.0)
    q = q_after(agent, [step(0, 1, 1, 1, discount=0.5), step(1, 2, 2, 2, discount=0.5), step(2, 3, 4, 3, ended=True)])
    assert [q[0, 1], q[1, 2], q[2, 3]] == [3, 4, 4] and np.count_nonzero(q) == 3


def test_true_online_sarsa_by_hand():
    agent = rl.agent("sarsa", trace_decay=0.5, learning_rate=0.5)
    q = q_after(agent, [step(0, 1, 2, 1, discount=0.5), step(1, 2, 8, 2, ended=True)])
    # The first step's λ-return is 2 + ½ (½ · 0 + ½ · 8).
    assert [q[0, 1], q[1, 2]] == [2, 4]


@pytest.mark.parametrize(("settings", "passed_back"), [({"trace_decay": 0.5}, 3.5), ({"lookahead": 3}, 5)])
def test_q_learning_passes_nothing_back_through_an_exploring_action(settings, passed_back):
    agent = rl.agent("q-learning", learning_rate=1.0, **settings)
    first_episode = [step(1, 2, 2, 5, ended=True)]
    for action, expected in (2, passed_back), (3, 2):
        q = q_after(agent, [*first_episode, step(0, 1, 1, 1, discount=0.5), step(1, action, 8, 5, ended=True)])
        assert [q[0, 1], q[1, action]] == [expected, 8]


def test_differential_q_learning_by_hand():
    agent = rl.agent("q-learning", learning_rate=0.5, average_rate=0.25)
    q = agent.init(KEY, rl.env("forest"))
    for each in step(0, 1, 4, 1, discount=1), step(1, 0, 3, 0, discount=1):
        update = agent.update(KEY, q, each)
        q = update.state
    # δ is 4, and then 3 − 1 + 2.
    assert [q(seen(0))[1], q(seen(1))[0], update.metrics["average_reward"]] == [2, 2, 2]


def test_off_policy_td_by_hand():
    agent = rl.agent("td", learning_rate=0.125, policy=np.full(11, 3), behaviour="random").prepare(rl.env("4x3"))
    u = after(agent, [step(0, 3, 2, 1, ended=True), step(1, 0, 2, 2, ended=True)]).u.function.weights
    assert u[:2, 0].tolist() == [1, 0]


FORMS = {
    "table": (rl.env("4x3", time_limit=9, discount=0.9), "table"),
    "features": (rl.env("4x3", time_limit=9, discount=0.9), "linear"),
    "tiles": (rl.env("mountain-car", time_limit=9, discount=0.9), rl.approximators.Tiles(4, 2)),
    "tiles whose passes are deferred": (rl.env("mountain-car", time_limit=12), rl.approximators.Tiles(4, 8)),
}
RATE = 0.03


def played(agent, env, count=36):
    """The agent's own steps, with its state at the start and after each, and Q-learning's Q(s, ·) before each."""

    def advance(carry, key):
        state, learned, age = carry
        act_key, step_key, reset_key, update_key = jax.random.split(key, 4)
        action = agent.act(act_key, learned, rl.Observation(state))
        action = action.action if isinstance(action, rl.Decision) else action
        successor, reward, terminated = env.step(step_key, state, action)
        truncated = ~terminated & (age + 1 == env.time_limit)
        discount = jnp.where(terminated, 0, env.discount)
        observations = rl.Observation(state), rl.Observation(successor)
        taken = rl.Transition(observations[0], action, reward, observations[1], discount, terminated, truncated)
        this_q = learned(observations[0]) if isinstance(agent, rl.agents.QLearning) else jnp.zeros(1)
        learned = agent.update(update_key, learned, taken)
        state = jnp.where(taken.ended, env.reset(reset_key), successor)
        return (state, learned, jnp.where(taken.ended, 0, age + 1)), (taken, learned, this_q)

    first = agent.init(KEY, env)
    _, (steps, states, this_q) = jax.lax.scan(advance, (env.reset(KEY), first, 0), jax.random.split(KEY, count))
    return jax.device_get((first, steps, states, this_q))


def function_of(state):
    q = getattr(state, "q", state)
    estimate, trace = (state.u, state.trace) if hasattr(state, "u") else (q.estimate, q.recent)
    return trace.of(estimate).whole_function if isinstance(trace, Trace) else estimate.function


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["td", "sarsa", "q-learning"])
@pytest.mark.parametrize("settings", [{"lookahead": 3}, {"trace_decay": 0.7}], ids=str)
@pytest.mark.slow
def test_the_updates_are_those_of_the_forward_view(name, form, settings):
    """n-step TD as the book's box has it, and the online λ-return algorithm, which redoes the episode at each step."""
    env, approximator = FORMS[form]
    acting = {"td": {"policy": "random"}, "sarsa": {"expected": True, "epsilon": 0.5}, "q-learning": {"epsilon": 0.5}}
    agent = rl.agent(name, learning_rate=RATE, approximator=approximator, **acting[name], **settings).prepare(env)
    first, steps, states, this_q = played(agent, env)
    function = function_of(first)
    gradients = jax.vmap(jax.grad(lambda function, obs: function(obs)[0]), (None, 0))
    x, next_x = (np.array(gradients(function, obs.value).weights[..., 0]) for obs in (steps.obs, steps.next_obs))
    rate = RATE / 4 if "tiles" in form else RATE
    outputs = 0 * steps.action if name == "td" else steps.action
    ours = [function.weights, *np.array(jax.vmap(function_of)(states).weights)]

    def successor_value(values):
        return 0.5 * values.max() + 0.5 * values.mean() if name == "sarsa" else values.max()

    def moved(theta, time, target):
        theta = theta.copy()
        theta[:, outputs[time]] += rate * (target - x[time] @ theta[:, outputs[time]]) * x[time]
        return theta

    # Ties are read from the agent's own numbers, since rounding decides them.
    explores = np.array([name == "q-learning" and q[a] < q.max() for q, a in zip(this_q, outputs, strict=True)])
    assert steps.ended.sum() >= 3 and explores.any() == (name == "q-learning")
    theta = np.array(function.weights, float)
    start = 0
    at_start = theta
    next_values = []
    for now in range(len(x)):
        next_values.append(successor_value(next_x[now] @ theta))

        def target(time, now=now):
            onward = next_values[time]
            if time < now and explores[time + 1] and "lookahead" in settings:
                onward = float(this_q[time + 1].max())
            elif time < now and not explores[time + 1]:
                weight = settings.get("trace_decay", 1)
                onward = (1 - weight) * onward + weight * target(time + 1)
            return steps.reward[time] + steps.discount[time] * onward

        if "lookahead" in settings:
            due = range(max(now - 2, start), now + 1 if steps.ended[now] else now - 1)
        else:
            due = range(start, now + 1)
            theta = at_start
        for time in due:
            theta = moved(theta, time, target(time))
        np.testing.assert_allclose(ours[now + 1], theta, atol=1e-6, rtol=1e-4)
        if steps.ended[now]:
            start = now + 1
            at_start = theta


@pytest.mark.parametrize("name", ["td", "sarsa", "q-learning"])
@pytest.mark.slow
def test_one_step_and_no_decay_are_the_plain_rule(name):
    # Wholly random actions keep rounding from sending the runs different ways.
    plain = rl.agent(name) if name == "td" else rl.agent(name, epsilon=1.0)
    expected, *others = (
        function_of(rl.train(KEY, rl.agent(plain, **settings), "4x3", steps=500).state).weights
        for settings in ({}, {"lookahead": 1}, {"trace_decay": 0})
    )
    assert np.abs(expected).max() > 0.5
    np.testing.assert_allclose(others, [expected] * 2, atol=1e-5)


@pytest.mark.parametrize("settings", [{"lookahead": 4}, {"trace_decay": 0.9}], ids=str)
@pytest.mark.slow
def test_q_learning_finds_the_optimal_values_from_random_actions(settings):
    table = rl.sweep(rl.agent("q-learning", epsilon=1.0, **settings), "4x3", seeds=8, steps=300_000).table()
    assert table.rms_error[0] < 0.02


@pytest.mark.parametrize("name", ["sarsa", "q-learning"])
@pytest.mark.slow
def test_the_defaults_solve_mountain_car(name):
    assert rl.sweep(name, "mountain-car", seeds=16, steps=200_000).data["return"].min() > -160


@pytest.mark.slow
def test_differential_learning_finds_the_gain():
    # Waiting for ever, the forest is at its oldest, and pays 4, unless it burned in the last two steps.
    forest = rl.env("forest", discount=1)
    agents = [rl.agent("q-learning"), rl.agent("sarsa", epsilon="ramp", lookahead=2), rl.agent("td", policy=[0, 0, 0])]
    data = rl.sweep(agents, forest, {"average_rate": [0.001]}, seeds=16, steps=100_000).data
    np.testing.assert_allclose(data.average_reward[..., -1].mean("seed"), 4 * 0.9**2, atol=0.05)


@pytest.mark.slow
def test_off_policy_td_diverges_on_bairds_example_and_on_policy_td_does_not():
    baird = rl.env("baird")
    features = rl.approximators.Linear(baird.observation_space.coordinates.__getitem__, [1, 1, 1, 1, 1, 1, 10, 1])
    behaviour = np.tile([1 / 7, 6 / 7], (7, 1))
    agent = rl.agent("td", approximator=features, learning_rate=0.01, behaviour=behaviour)
    off, on = (rl.train(KEY, rl.agent(agent, policy=policy), baird, steps=1000) for policy in ([0] * 7, behaviour))
    assert off.state.u.function.weights[7, 0] > 100 > 10 > np.abs(on.state.u.function.weights).max()


@pytest.mark.parametrize(
    ("name", "settings", "env", "message"),
    [
        ("td", {"lookahead": 2, "trace_decay": 0.5}, "4x3", "lookahead and trace_decay"),
        ("sarsa", {"double": True, "trace_decay": 0.5}, "4x3", "trace_decay and double"),
        ("td", {"behaviour": "random", "lookahead": 2}, "4x3", "lookahead and behaviour"),
        ("td", {"behaviour": "optimal", "policy": "random"}, "4x3", r"never takes down in state \(1,1\)"),
        ("sarsa", {"average_rate": 0.1}, "forest", "discount=1"),
        ("sarsa", {"average_rate": 0.1}, Counter(discount=1), "never terminate"),
        ("sarsa", {"average_rate": 0.1}, "4x3", "never terminate"),
        ("q-learning", {"average_rate": 0.1}, "mountain-car", "never terminate"),
    ],
)
def test_settings_that_would_mislead_are_refused(name, settings, env, message):
    with pytest.raises(rl.InputError, match=message):
        rl.sweep(rl.agent(name, **settings), env, seeds=1, steps=10)


def test_a_task_with_no_model_that_never_ends_is_accepted():
    run = rl.train(KEY, rl.agent("sarsa", average_rate=0.1), Forever(reward=3, discount=1), steps=2000)
    assert run.metrics["average_reward"][-1] == pytest.approx(3, abs=1e-3)


@pytest.mark.slow
def test_deferred_passes_stay_accurate_in_an_endless_episode():
    agent = rl.agent("td", policy=lambda state: 0, trace_decay=1, learning_rate=0.1)
    eager, deferred = (
        rl.train(
            KEY,
            agent,
            rl.envs.Tabular.from_rows(
                [0, 0, 1, 1], 0, [0, 1, 0, 1], 0.5, [1, 0, 2, 1], states=states, time_limit=10**6
            ),
            steps=50_000,
        )
        for states in (100, 600)
    )
    np.testing.assert_allclose(deferred.policy.utility(np.arange(2)), eager.policy.utility(np.arange(2)), rtol=1e-3)
