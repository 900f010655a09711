"""Learning from plain logs of (s, a, r, s′) rows."""

import io
import json

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxrl as rl
from jaxrl.formats import logs

# Every reward is negative, so an action that was never logged would win with its Q of 0.
LOG = "s,a,r,sp\n1,1,-1,2\n1,1,-3,1\n1,2,-5,1\n2,2,-1,10\n10,2,-1,1\n10,2,-3,1\n"
# At γ = ½: U₁ = −2 + (U₁ + U₂) / 4, U₂ = −1 + U₁₀ / 2 and U₁₀ = −2 + U₁ / 2.
VALUES = {"1": -40 / 11, "2": -32 / 11, "10": -42 / 11}
POLICY = {"1": "1", "2": "2", "10": "2"}


def table(text=LOG):
    return pd.read_csv(io.StringIO(text))


@pytest.fixture
def saved(tmp_path):
    def save(text=LOG):
        (tmp_path / "log.csv").write_text(text, encoding="utf-8")
        return str(tmp_path / "log.csv")

    return save


@pytest.mark.parametrize("agent", [name for name, make in rl.agents.NAMES.items() if make().is_off_policy])
def test_the_default_is_the_converged_batch_answer(agent, saved):
    learned = rl.learn(agent, saved(), discount=0.5)
    assert learned.converged and learned.values_by_label() == pytest.approx(VALUES)
    assert learned.policy_by_label() == POLICY and learned.utility("10") == pytest.approx(VALUES["10"])
    with pytest.raises(rl.InputError, match="give a label as text"):
        learned.utility(1)


@pytest.mark.slow
def test_replay_tends_to_the_same_answer_and_says_when_it_is_not_there():
    agent = rl.agent("q-learning", halving=3)
    with pytest.warns(UserWarning, match="not converged after 1 pass"):
        once = rl.learn(agent, table(), discount=0.5, passes=1)
    assert not once.converged and once.policy_by_label()["2"] == "2"
    often = rl.learn(agent, table(), discount=0.5, passes=1000)
    assert often.converged and often.values_by_label() == pytest.approx(VALUES, rel=1e-3)


@pytest.mark.slow
def test_a_passive_agent_learns_the_utilities_of_what_was_done():
    # State 1 now pays −3 on average, and moves on a third of the time.
    expected = np.linalg.solve(np.eye(3) - np.array([[2 / 3, 1 / 3, 0], [0, 0, 1], [1, 0, 0]]) / 2, [-3, -1, -2])
    for log in table(), table().drop(columns="a"):
        assert list(rl.learn("td", log, discount=0.5).values_by_label().values()) == pytest.approx(expected)


@rl.struct
class Largest(rl.Agent):
    """It keeps the largest reward in each state, which is no model's solution."""

    is_off_policy = True

    def init(self, key, env):
        return jnp.full(env.observation_space.size, -9.0)

    def update(self, key, state, step):
        return state.at[step.obs.value].max(step.reward)

    def policy(self, state, obs):
        return jnp.argmax(obs.legal)

    def utility(self, state, obs):
        return state[obs.value]


def test_a_users_agent_gets_the_rows_until_it_stops_changing():
    learned = rl.learn(Largest(), table())
    assert (learned.converged, learned.passes) == (True, 2)
    assert learned.values_by_label() == dict.fromkeys(VALUES, -1) and learned.policy_by_label() == POLICY


@pytest.mark.parametrize("agent", ["direct", rl.agent("td", trace_decay=0.9)])
def test_separate_rows_are_not_taken_for_consecutive_steps(agent):
    with pytest.raises(rl.InputError, match="learns from consecutive steps"):
        rl.learn(agent, table(), discount=0.5)


@pytest.mark.slow
def test_episodes_are_followed_where_the_log_has_them():
    rows = "episode,step,s,r,sp,done\n0,1,b,1,end,1\n1,0,b,5,end,1\n0,0,a,0,b,0\n"
    # Direct estimation credits a with its own episode only, where TD passes on all that is known of b.
    assert rl.learn("direct", table(rows)).values_by_label() == pytest.approx({"a": 1, "b": 3, "end": 0})
    with pytest.warns(UserWarning, match="not converged"):
        cut = rl.learn("direct", {"s": ["a", "b"], "r": [0, 5], "sp": ["b", "b"], "done": [0, 0]}, passes=1, discount=0)
    assert cut.values_by_label() == pytest.approx({"a": 0, "b": 5})


def test_a_state_that_is_never_left_is_terminal_with_a_warning():
    with pytest.warns(UserWarning, match="worth 0: '7'"):
        model = rl.env(table(LOG + "2,1,-2,7\n"))
    assert model.observation_space.labels == ("1", "2", "7", "10") and model.mdp().terminal.tolist() == [0, 0, 1, 0]


def test_a_log_that_never_ends_gives_its_bias_at_discount_one():
    with pytest.warns(UserWarning, match="long-run mean, -1.75 a step"):
        learned = rl.learn("q-learning", table())
    # Half of the time is spent in state 1, and a quarter in each of the others.
    assert learned.values_by_label() == pytest.approx({"1": -1 / 16, "2": 7 / 16, "10": -5 / 16})
    assert learned.policy_by_label() == POLICY


def test_the_model_of_a_log_is_an_environment(saved, jaxrl):
    (row,) = json.loads(jaxrl(f"solve {saved()} discount=0.5 --json"))
    assert row["values"] == pytest.approx(VALUES) and row["policy"] == POLICY
    assert row["start_value"] == pytest.approx(np.dot([3, 1, 2], list(VALUES.values())) / 6)


@pytest.mark.slow
def test_a_sweep_in_the_model_of_a_log():
    study = rl.sweep("q-learning", rl.env(table(), discount=0.5), seeds=4, steps=2000)
    assert study.table().policy_loss[0] == 0


def test_the_command_line(saved, jaxrl):
    half, none = json.loads(jaxrl(f"learn q-learning {saved()} discount=0.5,0 --json"))
    assert half["values"] == pytest.approx(VALUES) and (half["policy"], half["converged"]) == (POLICY, True)
    assert none["values"] == {"1": -2, "2": -1, "10": -2}
    assert jaxrl(f"learn q-learning {saved()} discount=0.5").split()[:3] == ["state", "utility", "action"]
    assert "give the log" in jaxrl("learn q-learning 4x3", status=2)


def test_a_log_beside_an_environment(saved, jaxrl):
    rows = 's,a,sp\n"(3,3)",right,"(4,3)"\n"(3,2)",right,"(4,2)"\n"(3,3)",right,"(3,2)"\n'
    (row,) = json.loads(jaxrl(f"learn q-learning 4x3 {saved(rows)} --json"))
    # The environment supplies the rewards and the endings.
    assert [row["values"]["(3,2)"], row["values"]["(3,3)"]] == pytest.approx([-1, (1 - 1.04) / 2])
    assert row["policy"] == {"(3,2)": "right", "(3,3)": "right"}
    with pytest.raises(rl.InputError, match="line 3: action 'left' cannot lead"):
        rl.learn("q-learning", "4x3", saved(rows.replace('right,"(4,2)"', 'left,"(4,2)"')))
    with pytest.raises(rl.InputError, match="no column episode"):
        rl.trials("4x3", saved(rows.replace("s,a,sp", "state,action,next_state")))


HEADER, *ROWS = LOG.splitlines()


@pytest.mark.parametrize(
    "text",
    [
        "\n".join([HEADER, *ROWS[::-1]]),
        LOG.replace(HEADER, "State,Action,Reward,Next State"),
        "\ufeffWeek 3\r\n\r\n" + LOG.replace(HEADER, "S,A,R,S′").replace(",", ";").replace("\n", "\r\n;;;\r\n"),
        LOG.replace(",", "\t").replace("10\n", "10.0\n"),
        table().assign(done=False, note="x").to_csv(),
        table().assign(done=[1, 0, 0, 0, 0, 0], truncated=[1, 0, 0, 0, 0, 0]).to_csv(index=False),
    ],
    ids=["reversed", "long names", "spreadsheet", "floats", "other columns", "time limit"],
)
def test_a_log_as_people_save_it(text, saved):
    clean = rl.env(table().to_dict("list"))
    assert rl.env(saved(text)) == clean == rl.env(table().astype(float))


def test_endings():
    rows = logs.read(table("s,a,r,sp,done\n1,0,0,2,False\n2,0,1,,True\n")).rows
    assert (rows.spaces[0].labels, rows.terminated.tolist()) == (("1", "2"), [False, True])
    with pytest.warns(UserWarning, match="If done marks time limits"):
        logs.read(table().assign(done=[0, 1, 0, 0, 0, 0]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("s,a,sp\n1,1,2\n", "no column reward"),
        (LOG + "1,1,high,2\n", "line 8: reward must be a finite number"),
        (LOG + "1,1,0,\n", "line 8: next_state is empty"),
        ("s,a,r,sp\nhome,go,0,work\nWork,go,0,home\n", "line 2: 'work' is spelt much like 'Work'"),
        ("s,a,r,sp,state\n1,1,0,1,1\n", "'state' appears twice"),
        ("s,move_action,r,sp\n1,1,0,1\n", "none called action"),
        ("s,a,r,sp,finished\n1,1,0,1,1\n", "call it terminated"),
        ("s,a,r,sp,count\n1,1,0,1,7\n", "each row of a log counts once"),
        ("s,a,r,sp,T\n1,1,0,1,0.3\n1,1,0,2,0.7\n", "each row of a log counts once"),
        ("discount=0.9\n" + LOG, "line 1 would be ignored"),
    ],
)
def test_a_log_that_could_be_misread_is_refused(text, message, saved):
    with pytest.raises(rl.InputError, match=message):
        rl.learn("q-learning", saved(text))


@pytest.mark.parametrize("name", ["size", "n", "Freq"])
def test_a_column_of_counts_is_refused(name):
    with pytest.raises(rl.InputError, match="counts once"):
        rl.env({"s": [0, 0], "a": [0, 0], "r": [1, 0], "sp": [0, 0], name: [90, 10]})


def test_tuples_numpys_files_and_a_column_of_next_actions_give_one_answer(tmp_path):
    rows = [(0, 0, 1, 10), (10, 1, 2, 2), (2, 0, 4, 0)]
    np.savetxt(tmp_path / "log.csv", rows, delimiter=",", header="s,a,r,sp")
    with_next_actions = dict(zip(["s", "a", "r", "s'"], zip(*rows, strict=True), strict=True)) | {"a'": [1, 0, 0]}
    for log in rows, tmp_path / "log.csv", with_next_actions:
        values = rl.learn("q-learning", log, discount=0.5).values_by_label()
        assert list(values) == ["0", "2", "10"] and values["0"] == pytest.approx(3 / (1 - 0.125))


def test_a_passive_agents_own_policy_is_not_ignored():
    with pytest.raises(rl.InputError, match="leave out policy"):
        rl.learn(rl.agent("td", policy={"a": "x"}), [("a", "x", 1, "a"), ("a", "y", 3, "a")], discount=0.5)


def test_an_endless_trap_does_not_look_better_than_the_way_out():
    rows = [("a", "out", -1, "goal", True), ("a", "in", -1, "trap", False), ("trap", "in", -1, "trap", False)]
    with pytest.warns(UserWarning, match="infinite"):
        learned = rl.learn("q-learning", rows)
    assert learned.values_by_label()["trap"] == -np.inf and learned.policy_by_label()["a"] == "out"
