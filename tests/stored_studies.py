"""The studies in `stored/`, one for each kind of thing that a study can hold.

`python tests/stored_studies.py FILE.zip` saves them all with the jaxrl that is installed. Run it once for each released
format. Beside each study goes what its runs did when it was saved, for later releases to match.
"""

import importlib.util
import json
import shutil
import sys
import tempfile
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from toys import Bandit, UpperConfidence

import jaxrl as rl
from jaxrl.envs.programs import Choose
from jaxrl.interface.adapters import as_agent


def features(obs):
    return jnp.stack([1.0, obs / 10, obs % 2])


def reward_features(obs, action, next_obs):
    return jnp.stack([1.0, next_obs / 10, next_obs == 10])


def potential(obs):
    return obs / 10


def network(outputs):
    return nn.Sequential([nn.Dense(4), nn.gelu, nn.Dense(outputs)])


USING = [features, reward_features, potential, network]
NARROW = {"width": 4}


def sweep(agent, env, axes=None, steps=1024, **options):
    return lambda: rl.sweep(agent, env, axes, seeds=2, steps=steps, reports=2, evaluation_episodes=2, **options)


def taught(learn, env, axes, policy="optimal", **options):
    def study():
        demonstrations = rl.rollout(env, policy, episodes=5)
        return learn(env, demonstrations, {"iterations": 2} | axes, seeds=2, evaluation_episodes=2, **options)

    return study


def learned(agent):
    return rl.sweep(agent, "4x3", seeds=1, steps=2000).best().policy


def search():
    ranges = {"epsilon": rl.Range(0, 1), "double": [False, True]}
    return rl.search("q-learning", "4x3", ranges, trials=4, batch=2, seeds=2, steps=500, reports=2)


STUDIES = {
    "direct": sweep("direct", "random-walk"),
    "adp": sweep("adp", "4x3", {"policy": ["optimal", "random"]}, watch=["(1,1)"]),
    "td": sweep(rl.agent("td", policy=[3] * 11), "4x3", {"trace_decay": [None, 0.5]}),
    "td-labelled-policy": sweep(rl.agent("td", policy={"0": "wait", "1": "cut", "2": "wait"}), "forest"),
    "td-learned-policy": lambda: sweep(rl.agent("td", policy=learned("sarsa")), "4x3")(),
    "active-adp": sweep("active-adp", "4x3"),
    "bayes": sweep("bayes", "forest"),
    "q-learning": sweep("q-learning", "4x3", {"exploration": list(rl.exploration.NAMES)}),
    "q-learning-episodes": lambda: rl.sweep(
        rl.agent("q-learning", double=True, learning_rate="ramp"), "cliff", seeds=[3, 9], episodes=4
    ),
    "sarsa": sweep("sarsa", "4x3", {"expected": [False, True]}),
    "actor-critic": sweep("actor-critic", "cartpole"),
    "dqn": sweep(rl.agent("dqn", **NARROW, capacity=100, warm_up=10, dueling=True), "cartpole"),
    "dqn-with-buffers": sweep(rl.agent("dqn", **NARROW, capacity=20, warm_up=10), "4x3", keep_buffers=True),
    "reinforce": sweep("reinforce", "hover", {"baseline": [True, False]}),
    "ppo": sweep(rl.agent("ppo", **NARROW, normalise_observations=True), "hover"),
    "ppo-with-buffers": sweep(rl.agent("ppo", **NARROW), "cartpole", keep_buffers=True),
    "pegasus": sweep(rl.agent("pegasus", directions=2, scenarios=2, horizon=20), "hover"),
    "random": sweep("random", ["4x3", "hover"]),
    "own-agent": sweep(UpperConfidence(), Bandit(), {"bonus": [0.5, 1.0]}),
    "table-linear-tiles": sweep("q-learning", "4x3", {"approximator": ["table", "linear", "tiles"]}),
    "boxes-linear-tiles": sweep(
        "sarsa", "cartpole", {"approximator": ["boxes", "linear", rl.approximators.Tiles(2, 2)]}
    ),
    "mlp": sweep(rl.agent("td", approximator="mlp", learning_rate=0.01, **NARROW), "4x3"),
    "own-features": sweep(rl.agents.QLearning(approximator=rl.approximators.Linear(features, [0, 1, 0])), "4x3"),
    "own-network": sweep(rl.agents.PPO(approximator=rl.approximators.Network(network)), "cartpole"),
    "shaped": sweep("q-learning", "shaped:4x3", {"scale": [0, 1]}),
    "shaped-by-table": sweep("q-learning", rl.envs.Shaped(rl.env("4x3"), np.arange(11) / 10)),
    "shaped-by-function": sweep("q-learning", rl.envs.Shaped(rl.env("4x3"), potential)),
    "rooms-program": sweep("q-learning", "rooms-program", steps=200),
    "own-program": sweep(
        "q-learning", rl.envs.Programmed(rl.env("4x3"), [Choose("up", "right"), Choose("left", 3, 0)])
    ),
    "gymnasium": lambda: sweep("q-learning", "gymnasium:FrozenLake-v1")(),
    "gymnax": lambda: sweep(
        rl.agent("ppo", **NARROW, rescale=True), "gymnax:Pendulum-v1", {"max_speed": [8.0, 20.0]}
    )(),
    "sample": sweep("q-learning", "4x3", rl.sample({"epsilon": rl.Range(0, 1)}, 2) * rl.paired({"slip": [0, 0.2]})),
    "search": search,
    "cloning": taught(rl.imitate, "4x3", {"demonstrations": [2, 5]}),
    "cloning-mlp": taught(rl.imitate, "cartpole", {"approximator": rl.approximators.MLP(4)}, "random"),
    "dagger": taught(rl.imitate, "4x3", {"queries": 10}, expert="optimal"),
    "dagger-learned-expert": lambda: taught(rl.imitate, "4x3", {"queries": 10}, expert=learned("actor-critic"))(),
    "max-margin": taught(rl.irl, "4x3", {}),
    "max-margin-exact": lambda: rl.irl("4x3", rl.solve("4x3"), {"iterations": 2, "features": reward_features}),
    "max-margin-learner": taught(rl.irl, "cartpole", {"learner_steps": 200}, "random"),
    "projection": taught(rl.irl, "4x3", {"features": rl.apprenticeship.Blocks(2)}, method="projection"),
    "max-entropy": taught(rl.irl, "4x3", {"slip": [0.2, 0.4]}, method="max-entropy", recorded_in="4x3"),
}
NAMES = [name for name in STUDIES if name != "gymnax" or importlib.util.find_spec("gymnax")]


def conduct(run):
    """A run's likeliest actions, sampled actions and utilities on fixed observations, and the sums of its arrays."""
    space = run.policy.observations
    if isinstance(space, rl.Discrete):
        observations = np.arange(min(space.size, 40))
    else:
        observations = 0.3 * np.sin(np.arange(12.0 * space.size)).reshape(12, -1)
    found = {"likeliest": run.policy(observations), "sampled": run.policy(observations, jax.random.key(0))}
    if as_agent(run.agent).estimates_utility:
        found["utility"] = run.policy.utility(observations)
    # A buffer counts as one array, however a release divides it.
    parts = jax.tree.leaves(run.state, is_leaf=lambda node: isinstance(node, rl.Buffer) and node.data is not None)
    found["sums"] = sorted(sum(np.sum(leaf, dtype=float) for leaf in jax.tree.leaves(part)) for part in parts)
    return {name: np.asarray(values, float).tolist() for name, values in found.items()}


def conducts(study):
    """Of each configuration's last seed."""
    return [conduct(study.run_at(row, len(study.run_options.seeds) - 1)) for row in range(len(study.table()))]


if __name__ == "__main__":
    # Under its own name, so that its functions are stored under the names that the tests know them by.
    from stored_studies import STUDIES

    with tempfile.TemporaryDirectory() as folder:
        for name, make in STUDIES.items():
            study = make()
            study.save(Path(folder, name))
            Path(folder, f"{name}.json").write_text(json.dumps(conducts(study)))
        shutil.make_archive(str(Path(sys.argv[1]).with_suffix("")), "zip", folder)
