"""An exported policy acts as the policy does, without jaxrl."""

import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from test_conformance import CASES, SEARCHING
from toys import Auditor, Doors, Forever, Remembers

import jaxrl as rl
from jaxrl.interface.adapters import as_agent, as_environment

COUNT = 16
WITHOUT_JAXRL = """
import pickle, sys, jax, numpy as np
for path, arguments, actions in pickle.load(sys.stdin.buffer):
    exported = jax.export.deserialize(open(path, "rb").read())
    assert exported.platforms == ("cpu", "cuda", "tpu")
    for place, action in enumerate(actions):
        np.testing.assert_allclose(exported.call(*jax.tree.map(lambda leaf: leaf[place], arguments)), action, atol=1e-6)
assert "jaxrl" not in sys.modules
"""


def made_up_policy(agent, env):
    """With noise in all that it learns, its normalisation included."""
    env = as_environment(env)
    agent = as_agent(agent).prepare(env)
    rng = np.random.default_rng(0)

    def noisy(leaf):
        return leaf + rng.random(np.shape(leaf), np.float32) if jnp.result_type(leaf) == jnp.float32 else leaf

    return rl.Policy.of(agent, jax.tree.map(noisy, jax.jit(agent.init)(jax.random.key(0), env)), env)


def observations(space, rng):
    if isinstance(space, rl.Dict):
        return {key: observations(part, rng) for key, part in space.items()}
    if isinstance(space, rl.Discrete):
        return rng.integers(space.size, size=COUNT)
    centre, half_width = space.centre_and_half_width
    return (centre + half_width * rng.uniform(-1, 1, (COUNT, *space.shape))).astype(space.dtype)


def exported_case(agent, env, path):
    policy = made_up_policy(agent, env)
    rng = np.random.default_rng(0)
    obs = observations(policy.observations, rng)
    legal = rng.random((COUNT, policy.actions.size)) < 0.5 if policy.needs_legal else None
    policy.export(path)
    return path, [obs] if legal is None else [obs, legal], np.asarray(policy(obs, legal=legal))


def loaded(path):
    return jax.export.deserialize(path.read_bytes())


def run_without_jaxrl(cases, folder):
    exported = [exported_case(*case, folder / str(number)) for number, case in enumerate(cases)]
    subprocess.run([sys.executable, "-c", WITHOUT_JAXRL], input=pickle.dumps(exported), check=True)


@pytest.mark.slow
def test_tables_tiles_networks_dicts_and_legal_actions(tmp_path):
    cases = [CASES["q-learning"], CASES["q-learning tiles"], CASES["ppo"], (CASES["dqn"][0], Doors())]
    run_without_jaxrl(cases, tmp_path)


@pytest.mark.slow
def test_every_agent(tmp_path):
    run_without_jaxrl([case for name, case in CASES.items() if name not in ("pqn gru", *SEARCHING)], tmp_path)


@pytest.mark.slow
def test_a_recurrent_network_is_called_with_its_memory(tmp_path):
    policy = made_up_policy(*CASES["pqn gru"])
    policy.export(tmp_path / "policy")
    memory, flat = None, tuple(jax.tree.leaves(policy.initial_memory()))
    for obs in np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32):
        action, flat = loaded(tmp_path / "policy").call(obs, flat, memory is None)
        expected, memory = policy.step(obs, memory)
        assert action == expected
        np.testing.assert_allclose(flat[0], memory["q"].hidden, atol=1e-5)


def test_a_batch_of_any_size(tmp_path):
    policy = made_up_policy(*CASES["q-learning"])
    policy.export(tmp_path / "policy", batched=True)
    for count in 1, 11:
        np.testing.assert_array_equal(loaded(tmp_path / "policy").call(np.arange(count)), policy(np.arange(count)))


def test_memory_is_carried_and_starts_afresh(tmp_path):
    rl.Policy(Remembers(), 0, rl.Box([-9], [9]), rl.Discrete(2)).export(tmp_path / "policy")
    exported = loaded(tmp_path / "policy")
    memory = tuple(np.full(leaf.shape, 7, leaf.dtype) for leaf in exported.out_avals[1:])
    actions = []
    for cue, is_first in (-1, True), (0, False), (3, False), (0, False), (-1, True):
        action, memory = exported.call(np.float32([cue]), memory, is_first)
        actions.append(int(action))
    assert actions == [0, 0, 1, 1, 0]


def test_no_other_file_is_replaced(tmp_path):
    path = tmp_path / "policy"
    made_up_policy(Auditor(action=0), Forever()).export(path)
    made_up_policy(Auditor(action=0), Forever()).export(str(path))
    for target in path, tmp_path:
        with pytest.raises(rl.InputError, match="left as it is"):
            made_up_policy(Auditor(action=1), Forever()).export(target)
    assert loaded(path).call(0) == 0 and b"test_export" not in path.read_bytes()


def test_a_policy_that_calls_python_is_refused(tmp_path):
    @rl.struct
    class Asks(Auditor):
        def policy(self, state, obs):
            return jax.pure_callback(np.int32, jax.ShapeDtypeStruct((), np.int32), obs, vmap_method="sequential")

    with pytest.raises(rl.InputError, match="calls back to Python"):
        made_up_policy(Asks(), Forever()).export(tmp_path / "policy")
    assert not list(tmp_path.iterdir())
