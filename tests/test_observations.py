"""Observations of any shape and type, and legal actions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import Doors

import jaxrl as rl

KEY = jax.random.key(0)


@rl.struct
class DiscreteDoors(Doors):
    observation_space = rl.Discrete(3)

    def observe(self, state):
        return state["lamp"]


SMALL_DQN = {"warm_up": 100, "batch_size": 32, "learning_rate": 3e-3, "lookahead": 1}
FOR_GAMES = "td-gammon", "samuel", "alphazero", "cfr"
LEARNERS = {
    "ppo": (rl.agent("ppo", width=16, rollout=16), Doors),
    "dqn": (rl.agent("dqn", width=16, **SMALL_DQN), Doors),
    "dqn conv": (rl.agent("dqn", approximator="conv", channels=4, width=16, dueling=True, **SMALL_DQN), Doors),
    "dqn quantiles": (rl.agent("dqn", width=16, quantiles=4, prioritised=True, **SMALL_DQN), Doors),
    "pqn": (rl.agent("pqn", width=16, rollout=4), Doors),
    "q-learning": (rl.agent("q-learning", double=True), Doors),
    "sarsa": (rl.agent("sarsa"), Doors),
    "expected sarsa": (rl.agent("sarsa", expected=True, exploration="softmax"), Doors),
    "actor-critic": (rl.agent("actor-critic", trace_decay=0), Doors),
    "reinforce": (rl.agent("reinforce"), Doors),
    "pegasus": (rl.agent("pegasus", scenarios=8), Doors),
    "active-adp": (rl.agent("active-adp"), DiscreteDoors),
    "q-learning traces": (rl.agent("q-learning", trace_decay=0.5, exploration="ucb"), Doors),
    "dyna-q": (rl.agent("dyna-q", bonus=1e-3), DiscreteDoors),
    "prioritised sweeping": (rl.agent("dyna-q", prioritised=True), DiscreteDoors),
    "bayes": (rl.agent("bayes"), DiscreteDoors),
}
FOLLOWERS = {
    "random": (rl.agent("random"), Doors),
    "td": (rl.agent("td", policy="random"), Doors),
    "direct": (rl.agent("direct", policy="random"), Doors),
    "adp": (rl.agent("adp", policy="random"), DiscreteDoors),
}


def test_the_tables_cover_every_agent_that_takes_discrete_actions():
    assert LEARNERS.keys() | FOLLOWERS.keys() >= rl.agents.NAMES.keys() - {"sac", "td3", *FOR_GAMES}


@pytest.mark.parametrize("name", LEARNERS | FOLLOWERS)
@pytest.mark.slow
def test_no_agent_takes_an_illegal_action(name):
    agent, env = (LEARNERS | FOLLOWERS)[name]
    data = rl.sweep(agent, env, seeds=2, steps=20_000, evaluation_episodes=96).data
    assert not data.diverged.any() and data.illegal.sum() == 0
    np.testing.assert_allclose(data["return"], 4 if name in LEARNERS else 2, atol=0.4)


def test_the_target_leaves_out_illegal_actions():
    # Optimism that is never corrected would raise the target above the true 2, if a locked door counted.
    @rl.struct
    class AlwaysLocked(DiscreteDoors):
        def reset(self, key):
            lamp = jax.random.randint(key, (), 0, 2)
            return {"lamp": lamp, "locked": 2}

    run = rl.train(KEY, rl.agent("q-learning", initial_value=50.0, learning_rate=0.2), AlwaysLocked, steps=3000)
    np.testing.assert_allclose(run.policy.utility([0, 1], legal=[True, True, False]), 2, atol=1e-3)


def test_an_agent_that_ignores_the_legal_actions_is_flagged():
    run = rl.train(KEY, rl.agent("td", policy=lambda obs: 0), Doors, steps=100)
    assert run.diverged


@pytest.mark.slow
def test_a_saved_policy_takes_dicts_and_asks_for_the_legal_actions(tmp_path):
    agent, env = LEARNERS["dqn conv"]
    rl.sweep(agent, env, seeds=1, steps=10_000, out=tmp_path, keep_buffers=True)
    run = rl.load(tmp_path).run()
    obs = jax.vmap(Doors().observe)({"lamp": jnp.arange(3)})
    assert run.policy(obs, legal=[True] * 3).tolist() == [0, 1, 2]
    assert run.policy(obs, legal=[False, True, False]).tolist() == [1, 1, 1]
    with pytest.raises(rl.InputError, match="legal="):
        run.policy(obs)
    rows = run.state.replay.rows.data
    assert {name: array.shape[-1] for name, array in rows.items()} == {"uint8": 12, "int32": 3, "bool": 8, "float32": 2}


@rl.struct
class Masked:
    """Action 1 pays best, and the mask rules it out."""

    rows: int = rl.static(0)
    discount: float = 0.0
    time_limit: int = 1

    observation_space = rl.Discrete(1)

    @property
    def action_space(self):
        mask = np.array([True, False, True])
        return rl.Discrete(3, available=mask[None] if self.rows else mask)

    def reset(self, key):
        return 0

    def step(self, key, state, action):
        return state, jnp.array([0.0, 9, 1])[action], True

    def observe(self, state):
        return state


def test_a_numpy_array_is_a_fixed_mask():
    study = rl.sweep("q-learning", Masked, {"rows": [0, 1]}, seeds=1, steps=200)
    assert study.table()["return"].tolist() == [1, 1] and study.run(rows=0).policy(0) == 2


@pytest.mark.parametrize(
    ("member", "method", "message"),
    [
        ("legal", lambda self, state: jnp.ones(3, int), "must give booleans"),
        ("legal", lambda self, state: jnp.ones(2, bool), "must give 3 flags"),
        ("observe", lambda self, state: {"lamp": 0}, "dict with the keys"),
        ("observe", lambda self, state: {"lamp": 0, "picture": jnp.zeros((3, 2))}, "For 'picture'.*uint8"),
        ("legal", lambda self, state: jnp.zeros(3, bool), "allowed no action"),
    ],
)
def test_a_mistake_is_named(member, method, message):
    with pytest.raises(rl.InputError, match=message):
        rl.check_env(rl.struct(type("Mistaken", (Doors,), {member: method})))


def test_gymnasium_gets_the_dict_and_the_mask():
    env = rl.to_gymnasium(Doors)
    obs, info = env.reset(seed=0)
    assert obs in env.observation_space and obs["picture"].dtype == np.uint8
    assert info["action_mask"].sum() == 2 and info["action_mask"][obs["lamp"]]


def test_a_pixel_that_would_wrap_round_marks_the_run():
    @rl.struct
    class Bright(Doors):
        brightness: int = 255

        def observe(self, state):
            return {"lamp": state["lamp"], "picture": jnp.full((3, 2), self.brightness)}

    assert [bool(rl.train(KEY, "random", Bright(brightness=each), steps=4).diverged) for each in (255, 256)] == [0, 1]


@pytest.mark.slow
def test_trials_with_an_illegal_action_are_refused():
    @rl.struct
    class Unmasked(Masked):
        action_space = rl.Discrete(3)

    with pytest.raises(rl.InputError, match="takes action '1' where"):
        rl.learn("q-learning", Masked, rl.rollout(Unmasked, "random", episodes=20))
