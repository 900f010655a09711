"""Dyna-Q and prioritised sweeping."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from test_agents import KEY, WORLD, seen, step

import jaxrl as rl
from jaxrl.rules import sampling
from jaxrl.rules.priority_queue import PriorityQueue


def after(steps, **settings):
    agent = rl.agent("dyna-q", **settings).prepare(WORLD)
    state = agent.init(KEY, WORLD)
    update = jax.jit(type(agent).update)
    for number, each in enumerate(steps):
        state = update(agent, jax.random.key(number), state, jax.tree.map(jnp.asarray, each))
    return state


def test_planning_by_hand():
    # One real update and two planned ones each halve the error.
    assert after([step(0, 1, 8, 1, ended=True)], planning_steps=2, learning_rate=0.5).q(seen(0))[1] == 7


def test_the_bonus_by_hand():
    steps = [step(0, 1, 8, 1, ended=True)] + [step(2, 0, 0, 3, ended=True)] * 4
    q = after(steps, planning_steps=200, learning_rate=1.0, bonus=0.5).q
    assert q(seen(0))[1] == 8 + 0.5 * 4**0.5
    assert q(seen(2))[0] == 0


@pytest.mark.slow
def test_dyna_q_plus_takes_an_untried_action_to_stay_put():
    agent = rl.agent("dyna-q", planning_steps=200, learning_rate=1.0, bonus=0.25).prepare(WORLD)
    state = agent.update(KEY, agent.init(KEY, rl.env(WORLD, discount=0.5)), step(0, 1, 8, 1, ended=True))
    assert state.q(seen(0)).tolist() == [4.25, 8, 4.25, 4.25]


def test_prioritised_sweeping_by_hand():
    steps = [step(state, 0, 0, state + 1, discount=0.5) for state in range(3)] + [step(3, 0, 8, 4, ended=True)]
    for planning_steps, threshold, expected in (3, 0, [0, 2, 4, 8]), (9, 0, [1, 2, 4, 8]), (9, 3, [0, 0, 4, 8]):
        q = after(steps, prioritised=True, planning_steps=planning_steps, threshold=threshold, learning_rate=0.5).q
        assert [q(seen(state))[0] for state in range(4)] == expected


@pytest.mark.parametrize(("model", "expected"), [("counts", 3), ("last", 9)])
@pytest.mark.slow
def test_the_model_counts_or_keeps_the_last(model, expected):
    steps = [step(0, 0, 0, 1, ended=True)] * 2 + [step(0, 0, 9, 2, ended=True)]
    assert after(steps, prioritised=True, model=model).q(seen(0))[0] == pytest.approx(expected)
    rate = rl.schedules.Harmonic(1, 0.003)
    assert after(steps, planning_steps=20_000, model=model, learning_rate=rate).q(seen(0))[0] == pytest.approx(
        expected, abs=0.3
    )


def test_a_predecessor_moves_with_its_last_outcome():
    steps = [step(state, 0, 0, 5, discount=0.5) for state in range(3)] + [step(1, 0, 0, 6, discount=0.5)]
    steps += [step(5, 0, 8, 7, ended=True), step(6, 0, 2, 7, ended=True)]
    q = after(steps, prioritised=True, model="last").q
    assert [q(seen(state))[0] for state in range(3)] == [4, 1, 4]


@pytest.mark.parametrize("prioritised", [False, True])
@pytest.mark.slow
def test_no_planning_is_q_learning(prioritised):
    dyna = rl.train(KEY, rl.agent("dyna-q", planning_steps=0, prioritised=prioritised), "4x3", steps=2000)
    plain = rl.train(KEY, "q-learning", "4x3", steps=2000)
    np.testing.assert_array_equal(dyna.state.q.estimate.function.weights, plain.state.estimate.function.weights)


@pytest.mark.slow
def test_the_books_maze_takes_fewer_episodes_with_planning():
    agent = rl.agent("dyna-q", learning_rate=0.1, epsilon=0.1)
    data = rl.sweep(agent, "maze", {"planning_steps": [0, 5, 50]}, seeds=100, episodes=50).data
    episodes = (data.episode_length.mean("seed") < 25).argmax("episode").values + 1
    assert 20 <= episodes[0] <= 32 and 4 <= episodes[1] <= 7 and episodes[2] == 3


def test_the_queue_gives_the_highest_priority_first():
    rng = np.random.default_rng(0)
    queue = PriorityQueue.empty(11)
    expected = np.zeros(11, np.float32)
    push = jax.jit(PriorityQueue.push)
    pop = jax.jit(PriorityQueue.pop)
    for _ in range(300):
        if expected.any() and rng.random() < 0.5:
            item, queue = pop(queue)
            assert item == expected.argmax()
            expected[item] = 0
        else:
            item = rng.integers(11)
            priority = np.float32(rng.random())
            queue = push(queue, jnp.int32(item), priority)
            expected[item] = max(expected[item], priority)
        assert queue.is_empty != expected.any()


def test_neighbouring_words_of_a_sequence_are_independent():
    words = sampling.word_in_sequence(jnp.uint32(12345), jnp.arange(128_000))
    cells = np.asarray(sampling.below(words, 8)).reshape(-1, 2) @ [8, 1]
    chi_squared = np.sum((np.bincount(cells) - 1000) ** 2 / 1000)
    assert 30 < chi_squared < 105


@pytest.mark.parametrize("prioritised", [False, True])
@pytest.mark.slow
def test_a_loop_that_pays_nothing_does_not_trap_the_policy_at_discount_1(prioritised):
    study = rl.sweep(rl.agent("dyna-q", prioritised=prioritised), "gymnasium:FrozenLake-v1", seeds=16, steps=100_000)
    assert study.table()["return"][0] > 0.7


def test_planning_is_discounted_only_where_a_loop_is_free():
    worlds = [WORLD, rl.env(WORLD, step_reward=0), rl.env("random-walk"), rl.env("maze")]
    assert [rl.agent("dyna-q").prepare(world).most_discount for world in worlds] == [1, 0.99, 1, 1]


@pytest.mark.parametrize("keep_buffers", [False, True])
@pytest.mark.slow
def test_training_goes_on_from_q_and_from_any_model_that_was_kept(keep_buffers):
    agent = rl.agent("dyna-q", prioritised=True)
    first = rl.train(KEY, agent, "maze", steps=20_000, keep_buffers=keep_buffers)
    second = rl.train(KEY, agent, "maze", steps=50, start_from=first, keep_buffers=True)
    assert second.policy.utility("(1,4)") == pytest.approx(0.95**13)
    assert second.state.planner.data.model.counts.sum() == 20_000 * keep_buffers + 50
