"""Shaping and partial programs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from test_contracts import Measured
from test_observations import DiscreteDoors
from toys import Counter

import jaxrl as rl
from jaxrl.envs import Programmed, Shaped
from jaxrl.envs.programs import Choose, Do, If, Until, While

KEY = jax.random.key(0)


@pytest.mark.parametrize(("name", "discount"), [("4x3", 0.9), ("4x3", 1.0), ("cliff", 0.95)])
@pytest.mark.slow
def test_shaped_q_is_q_less_the_potential(name, discount):
    world = rl.env(name, discount=discount)
    plain, potentials = rl.solve(world), 3 * np.random.default_rng(0).normal(size=(8, world.observation_space.size))
    shaped = rl.solve(Shaped(world), {"potential": potentials, "scale": [2.0]})[:, 0]
    np.testing.assert_allclose(shaped.q, plain.q - 2 * potentials[..., None], atol=1e-7)
    for policy in shaped.policy:
        np.testing.assert_allclose(rl.evaluate(world, policy).values, plain.values, atol=1e-7)


@pytest.mark.slow
def test_shaping_changes_what_is_learned_but_not_what_is_reported():
    data = rl.sweep("adp", "shaped:4x3", {"scale": [0, 5]}, seeds=2, steps=20_000, watch="(1,1)").data
    for name in "online_return", "return", "policy_loss", "rms_error":
        np.testing.assert_allclose(*data[name], atol=1e-5)
    np.testing.assert_allclose(-np.diff(data["utility (1,1)"], axis=0), 5 * 0.84, atol=1e-4)


@pytest.mark.slow
def test_shaping_cuts_the_steps_needed_fivefold():
    def solved(scale, steps):
        study = rl.sweep("q-learning", "shaped:sparse-grid", {"scale": scale}, seeds=128, steps=steps, reports=1)
        return study.table().policy_loss[0] < 0.05

    needed = next(steps for steps in range(10_000, 100_001, 10_000) if solved(1, steps))
    assert not solved(0, 5 * needed)


@pytest.mark.slow
def test_the_program_that_chooses_any_action_is_flat_learning():
    world = rl.env("4x3", discount=0.9)
    joined = Programmed(world, Choose("up", "down", "left", "right"))
    flat, programmed = (rl.train(KEY, "q-learning", env, steps=3000) for env in (world, joined))
    np.testing.assert_array_equal(flat.state.estimate.counts, programmed.state.estimate.counts)
    np.testing.assert_allclose(
        flat.state.estimate.function.weights, programmed.state.estimate.function.weights, atol=1e-5
    )
    np.testing.assert_allclose(rl.solve(joined).q, rl.solve(world).q, atol=1e-8)


def test_discounting_follows_physical_time():
    joined = Programmed(Counter(end=7), Choose(one=0, three=[0, 1, 0]))
    outcome = joined.step(KEY, joined.reset(KEY), 1)
    assert (outcome.reward, outcome.score, outcome.successor_weight(0.5), joined.observe(outcome.state)) == (
        1.75,
        3,
        0.125,
        3,
    )
    run = rl.train(KEY, "q-learning", joined, steps=20_000)
    np.testing.assert_allclose(run.state(rl.Observation(0)), 2 - 0.5**6, atol=1e-3)
    np.testing.assert_array_equal(run.returns, 7)


def corridor_program(world):
    def at_column(column):
        return lambda obs: world.cell(obs)[0] == column

    def top(obs):
        return world.cell(obs)[1] == 3

    climb = [Until(top, "up"), Choose(rush=Until(at_column(3), Do(lambda obs: 3)), step="right", wait="left")]
    return [
        Do("up"),
        If(at_column(1), Choose(climb=climb, sidle=["right", While(at_column(2), "right")]), Choose("up", "right")),
    ]


@pytest.mark.parametrize("agent", ["q-learning", "active-adp"])
@pytest.mark.slow
def test_learners_and_the_planner_agree_on_a_program(agent):
    world = rl.env("4x3", discount=0.9)
    joined = Programmed(world, corridor_program(world))
    exact, study = rl.solve(joined), rl.sweep(agent, joined, seeds=4, steps=40_000, watch="(1,1)@0")
    assert exact.converged and exact.start_value < rl.solve(world).start_value - 0.01
    assert study.data["utility (1,1)@0"][:, -1].mean() == pytest.approx(exact.start_value, abs=0.02)
    assert study.table().policy_loss[0] < 0.01


@pytest.mark.slow
def test_the_shipped_program_learns_three_times_sooner_in_physical_steps():
    def steps_until_good(name, episodes):
        returns = rl.sweep(
            "q-learning", name, seeds=8, episodes=episodes, reports=episodes // 20
        ).data.online_return.mean("seed")
        # Each physical step pays −1.
        return float(-20 * returns.cumsum()[np.flatnonzero(returns > -150)[0]])

    assert 3 * steps_until_good("rooms-program", 100) < steps_until_good("rooms", 1000)


def test_a_program_on_continuous_observations():
    def lean(obs):
        return jnp.int32(obs[2] + 0.5 * obs[3] > 0)

    joined = Programmed(rl.env("cartpole"), Choose(balance=[Do(lean)] * 5, shove=["right"] * 5))
    assert rl.sweep("reinforce", joined, seeds=2, steps=20_000).table()["return"][0] > 400


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (["up"], "no Choose"),
        (Choose("up", While(lambda obs: obs > 0, "left")), "without acting"),
        (Choose("up", "rihgt"), "Did you mean 'right'"),
        (Choose(0, 7), "from 0 to 3"),
    ],
)
def test_bad_programs_are_refused(program, message):
    with pytest.raises(rl.InputError, match=message):
        Programmed(rl.env("4x3"), program)


@pytest.mark.slow
def test_a_program_keeps_to_a_tables_available_actions(tmp_path):
    # From s, the bus to the end costs 5. Walking costs 1 for each of two stages, and there is no bus at m.
    rows = "state,action,next_state,probability,reward", "s,walk,m,1,-1", "s,bus,end,1,-5", "m,walk,end,1,-1"
    (tmp_path / "table.csv").write_text("\n".join(rows))
    table = rl.env(tmp_path / "table.csv")
    joined = Programmed(table, Choose("bus", "walk"))
    assert rl.solve(joined).start_value == -2
    run = rl.sweep("q-learning", joined, seeds=1, steps=200).run()
    assert run.score == -2 and run.policy("m") == 1
    with pytest.raises(rl.InputError, match="In state m the program can be left with only illegal actions"):
        Programmed(table, Choose(one="walk", both=["walk", "bus"]))


@pytest.mark.slow
def test_a_program_keeps_to_computed_legal_actions_and_passes_on_metrics():
    data = rl.sweep("q-learning", Programmed(DiscreteDoors(), Choose(0, 1, 2)), seeds=1, steps=2000).data
    assert data["return"] == 4 and data.illegal.sum() == 0
    joined = Programmed(Measured(end=7), Choose([0, 0, 0]))
    assert joined.step(KEY, joined.reset(KEY), 0).metrics == {"height": 1}
