import dataclasses
import json

import jax
import numpy as np
import pandas as pd
import pytest

import jaxrl as rl
from jaxrl.apprenticeship import Blocks, Rewarded
from jaxrl.apprenticeship.demonstrations import Demonstrations
from jaxrl.core.structs import Constant


@pytest.fixture(scope="module")
def demonstrations():
    return rl.rollout("4x3", episodes=200)


@pytest.mark.slow
def test_recording_then_both_commands(jaxrl, tmp_path):
    file = tmp_path / "demos.csv"
    jaxrl(f"rollout 4x3 --policy optimal --episodes 200 --out {file}")
    (cloned,), (inverted,) = (json.loads(jaxrl(f"{command} 4x3 {file} --json")) for command in ("imitate", "irl"))
    assert cloned["policy_loss"] < 0.02 and cloned["policy"]["(1,1)"] == "up" and cloned["return"] > 0.72
    assert inverted["policy_loss"] < 0.02 and inverted["converged"] and inverted["distance"] < 1e-3
    assert inverted["weights"]["(4,3)"] > inverted["weights"]["(4,2)"]
    assert "weight" in jaxrl(f"irl 4x3 {file}")
    assert "left as it is" in jaxrl(f"rollout cartpole --policy random --episodes 1 --out {file}", status=2)


@pytest.mark.parametrize("env", ["4x3", "cartpole", "hover"])
@pytest.mark.slow
def test_a_recording_reads_back(env, tmp_path):
    recorded = rl.rollout(env, "random", episodes=3)
    rl.save_trials(env, recorded, tmp_path / "trials.csv")
    jax.tree.map(
        lambda *both: np.testing.assert_allclose(*both, rtol=1e-6), rl.trials(env, tmp_path / "trials.csv"), recorded
    )
    assert recorded == rl.rollout(env, "random", episodes=300).first(3)


@pytest.mark.slow
def test_a_noisy_expert_errs_at_the_rate_asked():
    noisy = rl.rollout("4x3", episodes=2000, noise=0.4)
    assert np.mean(noisy.action != rl.solve("4x3").policy[noisy.obs]) == pytest.approx(0.3, abs=0.01)
    assert rl.irl("4x3", noisy.first(500), method="max-entropy").table().policy_loss[0] < 0.02


@pytest.mark.parametrize("method", ["max-margin", "projection", "max-entropy", "cloning"])
@pytest.mark.slow
def test_the_true_reward_changes_only_the_score(method, demonstrations):
    def learn(env):
        return rl.imitate(env, demonstrations) if method == "cloning" else rl.irl(env, demonstrations, method=method)

    usual, other = learn(rl.env("4x3")), learn(rl.env("4x3", step_reward=-2, exits={(4, 3): -5, (4, 2): 3}))
    jax.tree.map(np.testing.assert_array_equal, usual.best().state, other.best().state)
    assert usual.table().policy_loss[0] < 0.02 and other.table().policy_loss[0] > 1


@pytest.mark.slow
def test_the_mixture_earns_what_the_distance_guarantees():
    world = rl.env("4x3", discount=0.9)
    state = rl.irl(world, rl.solve(world), {"iterations": 4}).best().state
    mixed = sum(
        share * rl.evaluate(world, policy).start_value
        for share, policy in zip(state.mixture, state.policies, strict=True)
    )
    true_weights = np.array([-0.04] * 6 + [-1] + [-0.04] * 3 + [1])
    assert state.mixture.sum() == pytest.approx(1) and state.distance > 1e-3
    assert rl.solve(world).start_value - mixed == pytest.approx(float(true_weights @ state.gap / 0.1), abs=1e-4)


@pytest.mark.parametrize("discount", [0.8, 1.0])
@pytest.mark.parametrize("from_model", [True, False])
@pytest.mark.slow
def test_sampled_feature_expectations_converge_to_exact_ones(discount, from_model):
    world = Rewarded.zero(rl.env("4x3", discount=discount), None, 0.99)
    steps = Demonstrations.of(rl.rollout("4x3", episodes=5000))
    sampled = world.sampled_expectations(steps, np.ones(len(steps.obs), bool), from_model)
    exact = world.exact_expectations(rl.solve("4x3").policy)
    assert np.linalg.norm(sampled - exact) < 0.02 * np.linalg.norm(exact)


def abbeel_and_ngs_grid(side):
    rng, (column, row) = np.random.default_rng(0), np.divmod(np.arange(side**2), side)
    weights = rng.random(64) * (rng.random(64) < 0.1)
    state, action, way = np.indices((side**2, 4, 4)).reshape(3, -1)
    moved = [
        np.clip(at[state] + np.array(steps)[way], 0, side - 1)
        for at, steps in [(column, [0, 0, -1, 1]), (row, [1, -1, 0, 0])]
    ]
    reward = weights[column * 8 // side * 8 + row * 8 // side][state] / weights.sum()
    start = np.full(side**2, side**-2)
    env = rl.envs.Tabular.from_rows(
        state,
        action,
        moved[0] * side + moved[1],
        0.075 + 0.7 * (way == action),
        reward,
        start_probabilities=start,
        discount=0.99,
    )
    return dataclasses.replace(
        env, observation_space=rl.Discrete(side**2, coordinates=Constant(np.column_stack([column, row])))
    )


@pytest.mark.parametrize("method", ["max-margin", "projection"])
@pytest.mark.slow
def test_the_128_grid(method):
    env = abbeel_and_ngs_grid(128)
    study = rl.irl(env, rl.solve(env, tolerance=1e-4), {"features": Blocks(16)}, method=method)
    distances = study.curves["distance"][0, 0]
    assert study.best().state.weights.shape == (64,) and distances[-1] < 0.02 and np.all(np.diff(distances) <= 1e-7)


@pytest.mark.slow
def test_a_reward_survives_a_change_of_dynamics_and_a_clone_does_not(demonstrations):
    # At this slip a move nearly always goes sideways, so the old actions no longer mean what they did.
    changed = rl.env("4x3", slip=0.9)
    cloned = rl.imitate(changed, demonstrations).table().policy_loss[0]
    assert rl.irl(changed, demonstrations, method="max-entropy", recorded_in="4x3").table().policy_loss[0] < cloned / 2
    with pytest.raises(rl.InputError, match="same states"):
        rl.irl("cliff", demonstrations, recorded_in="4x3")


@pytest.mark.slow
def test_dagger_learns_what_one_demonstration_does_not_show(demonstrations):
    axes = {"demonstrations": 1}
    alone, asking = (rl.imitate("4x3", demonstrations, axes, expert=expert, seeds=16) for expert in (None, "optimal"))
    assert asking.curves["policy_loss"][..., -1].max() < 1e-6 < alone.curves["policy_loss"][..., -1].mean()


@pytest.mark.slow
def test_cartpole_from_a_saved_experts_demonstrations(jaxrl, tmp_path):
    jaxrl(f"sweep reinforce cartpole --seeds 4 --steps 300000 --out {tmp_path}/expert")
    jaxrl(f"rollout cartpole --policy {tmp_path}/expert --episodes 20 --out {tmp_path}/demos.csv")
    for command in "imitate", "irl":
        assert json.loads(jaxrl(f"{command} cartpole {tmp_path}/demos.csv --seeds 2 --json"))[0]["return"] >= 450


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("0,(1,1),up\n0,(9,9),up", r"line 3: Unknown state '\(9,9\)'"),
        ("0,(1,1),jump", "line 2: Unknown action 'jump'"),
        ("0,(1,1),up\n\n0,(3,3),up", r"line 2: action 'up' cannot lead from '\(1,1\)' to '\(3,3\)'"),
        ("0,(4,3),up", "line 2: state .* is terminal"),
        ("0,(1,1),\n0,(1,2),up", "line 2: action is empty"),
    ],
)
def test_bad_demonstrations_are_refused_with_their_line(rows, message, tmp_path):
    (tmp_path / "demos.csv").write_text("episode,state,action\n" + rows)
    with pytest.raises(rl.InputError, match=message):
        rl.trials("4x3", tmp_path / "demos.csv")


@pytest.mark.slow
def test_a_recording_replaces_only_a_shorter_one_of_the_same_episodes(jaxrl, tmp_path):
    command = f"rollout 4x3 --out {tmp_path}/demos.csv --episodes"
    for episodes in 2, 2, 5:
        jaxrl(f"{command} {episodes}")
    before = (tmp_path / "demos.csv").read_text()
    for change in "4", "5 --seed 1", "9 --policy random":
        assert "left as it is" in jaxrl(f"{command} {change}", status=2)
    assert (tmp_path / "demos.csv").read_text() == before


@pytest.mark.slow
def test_a_recording_of_a_program_keeps_its_discounts(tmp_path):
    env = rl.env("rooms-program", slip=0.0)
    recorded, exact = rl.rollout(env, episodes=2), rl.solve(env).start_value
    rl.save_trials(env, recorded, tmp_path / "trials.csv")
    for source in recorded, tmp_path / "trials.csv":
        assert rl.learn("adp", env, source).utility(int(recorded.obs[0])) == pytest.approx(exact, rel=1e-5)
        with pytest.raises(rl.InputError, match=r"summed at discount 0\.99"):
            rl.learn("adp", rl.env(env, discount=0.5), source)
    assert recorded.returns.tolist() == [-42, -42] and recorded.age[-1] == 41
    with pytest.raises(rl.InputError, match="need a duration column"):
        rl.learn("adp", env, pd.read_csv(tmp_path / "trials.csv").drop(columns="duration"))


@pytest.mark.slow
def test_a_recordings_return_is_unshaped(jaxrl, tmp_path):
    for name, env in ("plain", "4x3"), ("shaped", "shaped:4x3"):
        (row,) = json.loads(jaxrl(f"rollout {env} slip=0 --episodes 2 --out {tmp_path}/{name}.csv --json"))
        assert row["return"] == pytest.approx(0.84)


@pytest.mark.parametrize("other", ["cliff", "cartpole", "rooms-program", rl.env("4x3", walls=[(3, 2)])])
@pytest.mark.slow
def test_trials_of_another_environment_are_refused(other):
    with pytest.raises(rl.InputError, match=r"recorded with other|vary in length"):
        rl.learn("td", "4x3", rl.rollout(rl.env(other, time_limit=200), "random", episodes=3))


@pytest.mark.slow
def test_trials_are_matched_by_label():
    first = rl.envs.Tabular.from_rows([0, 1], 0, [1, 2], 1, [1, 10], states="abc")
    second = rl.envs.Tabular.from_rows([1, 0], 0, [0, 2], 1, [1, 10], states="bac")
    learned = rl.learn("direct", second, rl.rollout(first, episodes=1))
    assert [learned.utility(state) for state in "ab"] == [11, 10]


@pytest.mark.parametrize("recorded_in", ["4x3", "shaped:4x3"])
@pytest.mark.parametrize(("env", "potential"), [("4x3", 0), ("shaped:4x3", 0.84)])
@pytest.mark.slow
def test_trials_are_shaped_as_the_learners_environment_is(recorded_in, env, potential, tmp_path):
    plain = rl.rollout("4x3", episodes=5)
    expected = float(rl.learn("direct", "4x3", plain).utility("(1,1)")) - potential
    recorded = rl.rollout(recorded_in, rl.solve("4x3"), episodes=5)
    rl.save_trials(recorded_in, recorded, tmp_path / "trials.csv")
    table = pd.read_csv(tmp_path / "trials.csv")
    sources = [recorded, table.drop(columns="reward")]
    if recorded_in == env:
        sources.append(table.drop(columns="unshaped_reward", errors="ignore"))
    for source in sources:
        assert rl.learn("direct", env, source).utility("(1,1)") == pytest.approx(expected, abs=1e-5)
