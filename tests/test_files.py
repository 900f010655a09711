"""Maps, tables and demonstrations, as people save them."""

import json

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import jaxrl as rl

TABLE = """state,action,next_state,probability,reward
NA,go,01,0.3333,1.5
NA,go,1,0.3333,-2
NA,go,é,0.3333,0
NA,stop,end,1,0.25
01,go,end,1,3
1,go,end,1,1200.5
"""
HEADER = TABLE.splitlines(keepends=True)[0]
DEMONSTRATIONS = 'episode,state,action\n1,"(1,1)",up\n1,"(1,2)",left\n2,"(1,1)",right\n'
MAP = ". . . +1\n. # . -1\nS . . .\n"


def header(change):
    return lambda text: change(text.split("\n", 1)[0]) + "\n" + text.split("\n", 1)[1]


def semicolons(text):
    return text.replace(",", ";").replace(".", ",").replace("(1;", "(1,")


ANY_FILE = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "empty rows": lambda text: "\n" + text.replace("\n", "\n\n,,\n"),
    "a title": lambda text: "My first try, with notes\n\n" + text,
    "no last newline": str.rstrip,
}
SHEETS = ANY_FILE | {
    "semicolons and decimal commas": semicolons,
    "tabs": lambda text: semicolons(text).replace(";", "\t"),
    "letter case": header(lambda line: line.title().replace("_", " ")),
    "column order": lambda text: "\n".join(";".join(line.split(";")[::-1]) for line in semicolons(text).splitlines()),
    "spaces": lambda text: text.replace(",", " , "),
    "another column": lambda text: text.replace("\n", ",note\n"),
    "decomposed accents": lambda text: text.replace("é", "e\u0301"),
    "fractions": lambda text: text.replace("0.3333", "1/3"),
    "grouped thousands": lambda text: text.replace("1200.5", '"1,200.5"'),
    "bare cells": lambda text: text.replace('"', ""),
}
MAPS = ANY_FILE | {
    "no spaces": lambda text: "...+\n.#.-\ns...",
    "aligned": lambda text: "  " + text.replace(" ", "   ").replace("\n", " \n  "),
    "tabs": lambda text: text.replace(" ", "\t"),
    "commas": lambda text: text.replace(" ", ","),
    "semicolons and decimal commas": lambda text: text.replace(" ", ";").replace("1", "1,0"),
    "a title as long as a row": lambda text: "Our very first map\n\n" + text,
    "a spreadsheet's margins": lambda text: (
        "World;;;;;\n;;;;;\n" + "".join(f";{row.replace(' ', ';')};\n" for row in text.splitlines())
    ),
    "a list in Python": lambda text: '"FFFG",\n"F#F-",\n"SFFF",\n',
    "indented by tabs": lambda text: "\t" + text.replace("\n", "\n\t"),
    "a comment": lambda text: "# the 4x3 world, again\n" + text,
}


def saved(folder, name, text):
    (folder / name).write_bytes(text.encode())
    return folder / name


@pytest.mark.parametrize("variant", SHEETS)
def test_tables_and_demonstrations(variant, tmp_path):
    solution = rl.solve(saved(tmp_path, "table.csv", SHEETS[variant](TABLE)))
    assert solution.values_by_label() == pytest.approx({"NA": 1203 / 3, "01": 3, "1": 1200.5, "é": 0, "end": 0})
    trials = rl.trials("4x3", saved(tmp_path, "demos.csv", SHEETS[variant](DEMONSTRATIONS)))
    assert [each.tolist() for each in (trials.episode, trials.obs, trials.action)] == [[0, 0, 1], [0, 4, 0], [0, 2, 3]]


@pytest.mark.parametrize("variant", MAPS)
def test_maps(variant, tmp_path):
    assert rl.env(saved(tmp_path, "map.txt", MAPS[variant](MAP))) == rl.env(MAP) == rl.env("4x3")


def test_a_start_is_a_label(jaxrl, tmp_path):
    rows = json.loads(jaxrl(f"solve {saved(tmp_path, 'table.csv', TABLE)} start=01,1 --json"))
    assert [(row["start"], row["start_value"]) for row in rows] == [("01", 3), ("1", 1200.5)]
    assert "Did you mean 'NA'" in jaxrl(f"solve {tmp_path}/table.csv start=na", status=2)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (
            "t.csv",
            TABLE.replace("end,1,3", "end,0.9,3"),
            "line 6: the probabilities of action 'go' in state '01' sum to 0.9",
        ),
        ("t.csv", TABLE.replace("-2", "NaN"), "line 3: reward must be a finite number"),
        ("t.csv", TABLE.replace("-2", ""), "line 3: reward is empty"),
        ("t.csv", TABLE.replace("0.3333", "-0.5", 1), "line 2: probability must be from 0 to 1"),
        ("t.csv", TABLE.replace("1.5", "1,5"), "line 2: 6 cells"),
        ("t.csv", TABLE.replace("probability", "prob"), "line 1: the header has no column probability"),
        ("t.csv", TABLE + "end,go,na,1,0", "line 8: 'na' has no rows, but 'NA' has"),
        ("t.csv", "state;action;next_state;probability;reward\na;b;c;1;1,000", "line 2: reward is 1,000, in which"),
        ("t.csv", TABLE.replace("reward", "reward,done"), "call it terminated"),
        ("t.csv", "", "no header"),
        ("m.txt", ". . +1\n\nS .", "line 3: 2 cells, but line 1 has 3"),
        ("m.txt", ". x +1\nS . .", "line 1: 'x' is not a cell"),
        ("m.txt", "..+1\nS...", "Put spaces"),
        ("m.txt", ". +1\n. .", "no start"),
        ("m.txt", "Map\n----\nS..G", "line 2 could underline the title"),
        ("m.txt", "slip: 0\nS . . +1", "line 1 would be ignored"),
        ("m.csv", "S,.,+1", "must end in .txt"),
        ("t.csv", "Discount,0.9\n" + TABLE, "line 1 would be ignored"),
        ("t.csv", HEADER.replace("\n", ",stop\n") + "a,go,a,1,1,x\nb,go,a,1,1,", "'stop'.*call it terminated"),
        ("t.csv", HEADER.replace("\n", ",reward.1\n") + "a,go,b,1,1,2", "'reward' twice"),
        *(
            ("t.csv", f'{HEADER}a,go,"{first}",1,1\n"{second}",go,c,1,1', "has no rows")
            for first, second in [
                ("(1,1)", "(np.int64(1), np.int64(1))"),
                ("1000", "1e3"),
                ("0", "-0.0"),
                ("0.3", "0.30000000000000004"),
                ("café", "cafe"),
            ]
        ),
        ("m.txt", "ooo+\n.#.-\nS...", "line 1: 'o' is not a cell"),
        ("m.txt", "oooo+\n.#.-\nS...", "line 1: 'o' is not a cell"),
        ("m.txt", "lava lava lava +1\n. # . -1\nS . . .", "line 1: 'lava' is not a cell"),
        ("m.txt", "goal . . . .\n. # . -1\nS . . .", "line 1: 'goal' is not a cell"),
        ("m.txt", "S;;#\n;;\n#;;+1", "line 1: cell 2 is empty"),
        ("m.txt", "S;.;#\n;;\n#;.;+1", "line 2: cell 1 is empty"),
        ("m.txt", ";\nS;+1", "line 1: cell 1 is empty"),
        ("m.txt", "S\t#\t\n\t.\t+1", "line 1: cell 3 is empty"),
        ("m.txt", ",0,1,2\n0,S,.,+\n1,.,.,.", "line 1 seems to number the columns"),
        ("m.txt", "0,1,2\nS,.,+\n.,.,.", "line 1 seems to number the columns"),
        ("m.txt", "2 S . +\n1 . . .", "number its rows"),
        ("m.txt", "S . 1,000", "could mark decimals or thousands"),
        ("m.txt", "S,.,1,000", "part of a number"),
        ("m.txt", "S . 1 000", "part of a number"),
        ("t.csv", HEADER + "0,go,1.0,1,0\n1,go,2.0,1,10", "line 2: '1.0' has no rows"),
        ("t.csv", HEADER + '"(0,0)",go,"(0, 1)",1,0\n"(0,1)",go,end,1,10', r"line 2: '\(0, 1\)' has no rows"),
        ("t.csv", HEADER + "a,go,living_room,1,0\nliving room,go,end,1,10", "'living_room' has no rows"),
        ("t.csv", HEADER + "a,go,b\u200b,1,0\nb,go,end,1,10", "has no rows, but 'b' has"),
        ("t.csv", HEADER + "home,walk,end,1,0\nHome,ride,end,1,10", "line 3: 'Home' is spelt much like 'home'"),
        ("t.csv", HEADER + "a,go,b,1,0\nb,Go,end,1,10", "line 3: 'Go' is spelt much like 'go'"),
        ("t.csv", "a,go,b,1,0\n" + HEADER + "b,go,end,1,10", "line 1 seems to be a row"),
        ("t.csv", HEADER.replace("\n", ",over\n") + "a,go,a,1,1,yes", "'over'.*call it terminated"),
        ("t.csv", HEADER.replace("\n", ",\n") + "a,go,a,1,1,TRUE", "call it terminated"),
        ("t.csv", HEADER.replace("\n", ",Gamma\n") + "a,go,a,1,1,0.9", "Give discount="),
        ("t.csv", HEADER.replace("\n", ",note\n") + 'a,go,b,1,1,"hm\nb,go,c,1,5,\n', "Is a quote left open"),
        ("t.csv", HEADER + "a,go,b,1,1 1/2", "reward must be a finite number"),
        ("t.csv", HEADER + "a,go,b,1,1_0", "reward must be a finite number"),
        ("t.csv", HEADER.replace(",", ";") + "a;go;b;1;1.000", "could mark decimals or thousands"),
    ],
)
def test_bad_files_are_refused_with_the_line(name, text, message, tmp_path):
    with pytest.raises(rl.InputError, match=message):
        rl.env(saved(tmp_path, name, text))


def test_files_that_cannot_be_read(tmp_path):
    (tmp_path / "latin.csv").write_bytes(TABLE.encode("latin-1"))
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(2**30)
    for name, message in ("latin", "not UTF-8"), ("huge", "limit of 512 MB"), ("absent", "No such file"):
        with pytest.raises(rl.InputError, match=message):
            rl.env(tmp_path / f"{name}.csv")


@pytest.mark.parametrize(
    "form", [np.asarray, lambda arrays: list(map(sparse.csr_matrix, arrays))], ids=["dense", "sparse"]
)
def test_pymdptoolboxs_layout(form):
    transitions = np.array([[[0.1, 0.9, 0], [0.1, 0, 0.9], [0.1, 0, 0.9]], [[1, 0, 0]] * 3])
    rewards = np.array([[0, 0], [0, 1], [4, 2.0]])
    for given in rewards, form(np.repeat(rewards.T[..., None], 3, axis=2)):
        env = rl.envs.Tabular.from_arrays(form(transitions), given, discount=0.9)
        np.testing.assert_allclose(rl.solve(env).values, [26.244, 29.484, 33.484])
    np.testing.assert_allclose(rl.solve(rl.env("forest", discount=0.9)).values, [26.244, 29.484, 33.484])


@pytest.mark.slow
def test_one_state_with_very_many_successors():
    count, rng = 50_000, np.random.default_rng(0)
    chances, rewards, others = (
        rng.dirichlet(np.ones(count)),
        rng.normal(size=count) + np.arange(count) / count,
        1 + np.arange(count),
    )
    columns = [0 * others, others], [others, 0 * others], [chances, 1 + 0 * chances], [rewards, 0 * chances]
    state, successor, probability, reward = map(np.concatenate, columns)
    env = rl.envs.Tabular.from_rows(state, 0, successor, probability, reward, discount=0.9)
    assert env.model.successors.size < 10 * count
    assert rl.solve(env).start_value == pytest.approx(chances @ rewards / (1 - 0.81))
    outcome = jax.vmap(lambda key: env.step(key, 0, 0))(jax.random.split(jax.random.key(0), 20_000))
    np.testing.assert_allclose(outcome.reward, rewards[outcome.state - 1], rtol=1e-5)
    assert outcome.state.mean() == pytest.approx(chances @ others, rel=0.02)


def test_labels_that_must_be_different_are_not_questioned(tmp_path):
    rows = "a,x,A,1,1\na,X,end,1,0\nA,x,End,1,2\nX_O,x,XO_,1,3\n1 23,x,12 3,1,1 200\n"
    assert rl.solve(saved(tmp_path, "t.csv", HEADER + rows)).values[:4].tolist() == [3, 2, 3, 1200]


def test_a_table_may_be_saved_as_text(tmp_path):
    assert rl.env(saved(tmp_path, "t.txt", TABLE.replace(",", "\t"))) == rl.env(saved(tmp_path, "t.csv", TABLE))


def test_numbers_in_trials_are_labels_where_labels_are_numbers(tmp_path):
    env = rl.env(saved(tmp_path, "t.csv", HEADER + "2,1,1,1,0\n1,0,0,1,5\n"))
    as_floats = saved(tmp_path, "trials.csv", "episode,state,action\n0,2.0,1.0\n0,1.0,0.0\n0,0.0,\n")
    for source in as_floats, pd.read_csv(as_floats):
        trials = rl.trials(env, source)
        assert (trials.obs.tolist(), trials.action.tolist(), trials.reward.tolist()) == ([0, 1], [0, 1], [0, 5])


POLE = "episode,position,velocity,angle,angular_velocity,action"


@pytest.mark.parametrize(
    ("env", "text", "message"),
    [
        ("cartpole", f"{POLE},done\n0,0,0,0,0,1,1", "'done'.*call it terminated"),
        ("cartpole", f"{POLE},fell\n0,0,0,0,0,1,True", "'fell'.*call it terminated"),
        ("cartpole", f"{POLE},Rewards\n0,0,0,0,0,1,5", "'rewards' and none called reward"),
        ("cartpole", f"{POLE},next_position\n0,0,0,0,0,1,5", "no column 'next_velocity'"),
        ("cartpole", f"{POLE},step\n0,0,0,0,0,1,0\n0,0,0,0,0,1,1\n0,0,0,0,0,1,3", "line 3: step 2 of this episode"),
        ("cartpole", f"{POLE},t\n0,0,0,0,0,1,1\n0,0,0,0,0,1,0", "line 3: t goes back"),
        ("cartpole", f"{POLE},truncated\n0,0,0,0,0,1,1\n0,0,0,0,0,1,0", "line 2: the episode is cut short"),
        ("cartpole", f"{POLE}\n0,0,0,0,0,1\n1,0,0,0,0,1\n0,0,0,0,0,1", "line 2: this episode goes on further down"),
        ("cartpole", f"{POLE}\n1,0,0,0,0,1\n1.0,0,0,0,0,1", "line 3: episode '1.0' is spelt much like"),
        ("cartpole", "Unnamed: 0,episode,a,b,c,action\n7,0,.1,.2,.3,1", "found: a, b, c"),
        ("cartpole", "n,episode,a,b,c,action\n" + "".join(f"{n},0,0,0,0,1\n" for n in range(3)), "'n' seems to count"),
        ("cartpole", "episode,x1,x0,x2,x3,action\n0,0,0,0,0,1", "in order"),
        ("cartpole", "episode,cart_position,pole_angle,cart_velocity,spin,action\n0,0,0,0,0,1", "another's place"),
        ("4x3", "episode,state,Reward (EUR)\n0,(1,1),5\n0,(1,2),", "none called reward"),
        ("4x3", "episode,state,action,state'\n0,(1,1),up,(1,2)", "none called next_state"),
        ("4x3", "one,(1,1),up\nepisode,state,action\ntwo,(1,1),up", "line 1 seems to be a row"),
        ("4x3", "subject,episode,state,action\na,1,(1,1),up\nb,1,(1,1),up", "line 3: subject changes"),
        ("shaped:4x3", "episode,state,reward\n0,(1,1),-0.04\n0,(1,2),", "as unshaped_reward"),
        ("4x3", "episode,state,actions\n0,(1,1),up\n0,(1,2),", "'actions' and none called action"),
        ("4x3", "episode,state,action,reward\n0,(3,3),right,\n0,(4,3),,1", "line 3: a reward belongs in the row"),
    ],
)
def test_trials_that_could_be_misread_are_refused(env, text, message, tmp_path):
    with pytest.raises(rl.InputError, match=message):
        rl.trials(env, saved(tmp_path, "trials.csv", text))


def test_an_ending_may_be_marked_on_the_final_state(tmp_path):
    trials = rl.trials("cartpole", saved(tmp_path, "t.csv", f",{POLE},terminated\n0,0,0,0,0,0,1,0\n1,0,0,0,1,0,,1"))
    assert trials.terminated.tolist() == [True]


def test_pandas_tables_in_any_form():
    table = pd.DataFrame({"episode": 1, "step": [1, 0], "state": ["(1,2)", "(1,1)"], "action": [np.nan, "up"]})
    forms = table.convert_dtypes(), table.set_index(["episode", "step"]), table.to_dict("list")
    assert all(rl.trials("4x3", form) == rl.trials("4x3", table) for form in forms)
    assert rl.trials("4x3", table).next_obs.tolist() == [4]
    for form in table.to_dict(), table.to_dict("records"):
        with pytest.raises(rl.InputError, match="a list"):
            rl.trials("4x3", form)
