import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl as rl


@pytest.mark.parametrize("physics", [{}, {"length": 0.8, "pole_mass": 0.4, "cart_mass": 2.0, "force": 7.0}])
def test_cartpole_matches_gymnasium_step_by_step(physics):
    ours, theirs = rl.envs.CartPole(**physics), gymnasium.make("CartPole-v1").unwrapped
    theirs.length, theirs.force_mag, theirs.masspole = ours.length, ours.force, ours.pole_mass
    theirs.total_mass, theirs.polemass_length = ours.cart_mass + ours.pole_mass, ours.pole_mass * ours.length
    rng = np.random.default_rng(0)
    with jax.enable_x64(True):
        step = jax.jit(ours.step)
        for episode in range(20):
            theirs.reset(seed=episode)
            state, terminated = jnp.asarray(theirs.state), False
            while not terminated:
                # Even episodes fall over. Odd ones balance, leaning, until they leave the track.
                action = int(state[2] + 0.3 * state[3] > 0.03) if episode % 2 else int(rng.integers(2))
                state, reward, terminated = step(None, state, action)
                assert (reward, terminated) == theirs.step(action)[1:3]
                np.testing.assert_allclose(state, theirs.state, rtol=0, atol=1e-13)
                # The pole is unstable, and would magnify the last bit.
                state = jnp.asarray(theirs.state)


def test_cartpole_starts_as_gymnasium_does():
    starts = jax.vmap(rl.env("cartpole").reset)(jax.random.split(jax.random.key(0), 2000))
    np.testing.assert_allclose([starts.min(0), starts.max(0)], [[-0.05] * 4, [0.05] * 4], atol=1e-3)


def test_the_books_open_loop_plan():
    world = rl.env("4x3")
    mdp, belief, reached = world.mdp(), np.asarray(world.mdp().start), 0
    for name in "up", "up", "right", "right", "right":
        action, moved = world.action_space.index(name, "action"), np.zeros(len(belief))
        np.add.at(moved, mdp.successors[:, action], belief[:, None] * mdp.probabilities[:, action])
        belief, reached = moved, reached + moved[world.observation_space.index("(4,3)", "state")]
    assert reached == pytest.approx(0.32776)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"walls": [(5, 1)]}, r"\(5,1\), a wall, is off the grid"),
        ({"exits": {(0, 1): 1}}, r"\(0,1\), an exit, is off the grid"),
        ({"walls": [(1, 1)]}, r"\(1,1\) is both a wall and a start"),
        ({"exits": {(2, 2): float("nan")}}, r"reward at \(2,2\)"),
        ({"walls": [3]}, "walls must be a list of cells"),
        ({"width": 10**5, "height": 10**5}, "may have 4,194,304 cells"),
    ],
)
def test_bad_grids_are_refused(fields, message):
    with pytest.raises(rl.InputError, match=message):
        rl.envs.GridWorld(**fields)


def test_a_cell_may_be_a_tuple_wherever_it_may_be_a_label():
    learned = rl.learn("direct", "4x3", [[(1, 1), (1, 2), (1, 3), (2, 3), (3, 3), (4, 3)]])
    assert learned.utility((3, 3)) == learned.utility("(3,3)") == 1 and learned.utility([3, 3]).shape == (2,)
    assert "utility (1,1)" in rl.sweep("td", "4x3", seeds=1, steps=9, watch=[(1, 1)]).curves
    with pytest.raises(rl.InputError, match=r"Unknown state '\(2,2\)'"):
        learned((2, 2))
