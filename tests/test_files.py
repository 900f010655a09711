"""Maps, tables and demonstrations, as people save them."""

import json

import jax
import numpy as np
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
