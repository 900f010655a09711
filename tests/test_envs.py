import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import shortest_path

import jaxrl as rl
from jaxrl.planning.solution import model_of


@pytest.mark.parametrize("physics", [{}, {"length": 0.8, "pole_mass": 0.4, "cart_mass": 2.0, "force": 7.0}])
@pytest.mark.slow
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
        ({"wind": [1, 2]}, "one for each of the 4 columns"),
        ({"wind": [0, 0, 0, 0.5]}, "wind must be a list of whole numbers"),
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


@pytest.mark.parametrize("physics", [{}, {"force": 0.003, "gravity": 0.002}])
def test_mountain_car_matches_gymnasium_step_by_step(physics):
    ours, theirs = rl.env("mountain-car", **physics), gymnasium.make("MountainCar-v0").unwrapped
    theirs.force, theirs.gravity = ours.force, ours.gravity
    rng = np.random.default_rng(0)
    visited = []
    with jax.enable_x64(True):
        step = jax.jit(ours.step)
        for episode in range(5):
            theirs.reset(seed=episode)
            state, terminated = jnp.asarray(theirs.state), False
            while not terminated:
                # Mostly with the motion, which swings the car into the left end and then up to the goal.
                action = int(rng.integers(3)) if rng.random() < 0.1 else 2 * int(theirs.state[1] > 0)
                state, reward, terminated = step(None, state, action)
                assert (reward, terminated) == theirs.step(action)[1:3]
                np.testing.assert_allclose(state, theirs.state, rtol=0, atol=1e-12)
                visited.append(theirs.state)
    assert np.min(visited, axis=0)[0] == -1.2


def moves_from(world, cell, action):
    """The chance of each cell that a move can end in."""
    states, mdp = world.observation_space, model_of(world)
    entry = states.index(cell, "state"), world.action_space.index(action, "action")
    chances = np.bincount(mdp.successors[entry], mdp.probabilities[entry])
    return {states.labels[state]: round(chances[state], 6) for state in np.flatnonzero(chances)}


def test_the_books_shortest_paths():
    assert shortest_path(rl.env("windy")) == 15
    assert shortest_path(rl.env("maze")) == 14
    assert rl.env("maze").observation_space.size == 47


def test_wind_is_added_to_a_move_before_the_edge_stops_it():
    world = rl.env("windy")
    cells = [(column, row) for column in range(1, 11) for row in range(1, 8)]
    successors = model_of(world).successors[..., 0]
    for column, row in cells:
        for action, (right, up) in enumerate([(0, 1), (0, -1), (-1, 0), (1, 0)]):
            expected = np.clip([column + right, row + up + int("0001112210"[column - 1])], 1, [10, 7])
            successor = successors[world.observation_space.index((column, row), "state"), action]
            assert world.observation_space.labels[successor] == "({},{})".format(*expected)


def test_wind_blows_a_slip_too_and_walls_stop_it():
    assert moves_from(rl.env("windy", slip=0.2), (7, 2), "right") == {"(8,4)": 0.8, "(7,5)": 0.1, "(7,3)": 0.1}
    shaft = rl.envs.GridWorld(2, 5, walls=[(1, 4)], slip=0, wind=[4, -2])
    assert moves_from(shaft, (1, 1), "up") == {"(1,3)": 1}
    assert moves_from(shaft, (2, 4), "left") == {"(2,2)": 1}
