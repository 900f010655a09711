"""A study is known by what it computes, and a path means one file."""

import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import Forever, UpperConfidence

import jaxrl as rl
from jaxrl.engine.pool import Pool

WORLD = """
import pathlib
import jax, jax.numpy as jnp, numpy as np, jaxrl as rl
import neighbour

CONSTANT = 1.0
ON_HOST = 1.0
AT_IMPORT = float((pathlib.Path(__file__).parent / "early.txt").read_text())

@jax.jit
def helper(): return 1.0

def on_host(): return np.float32(ON_HOST * float((pathlib.Path(__file__).parent / "host.txt").read_text()))

class Base:
    def inherited(self): return 1.0

@rl.struct
class World(Base):
    Pay: float = 1.0
    discount: float = 0.9
    time_limit: int = 5
    observation_space = rl.Discrete(2)
    action_space = rl.Discrete(2)

    @property
    def derived(self): return 1.0

    def reset(self, key): return jnp.int32(0)
    def observe(self, state): return state
    def step(self, key, state, action):  # a comment
        late = float((pathlib.Path(__file__).parent / "late.txt").read_text())
        called = jax.pure_callback(on_host, jnp.zeros(()), vmap_method="sequential")
        factors = CONSTANT * AT_IMPORT * late * helper() * self.inherited() * self.derived * neighbour.FACTOR * called
        return state, self.Pay * jax.nn.relu(factors), True
"""
FILES = {"world.py": WORLD, "neighbour.py": "FACTOR = 1.0\n", "early.txt": "1.0", "late.txt": "1.0", "host.txt": "1.0"}
EDITS = {
    "a constant": ("world.py", "CONSTANT = 1.0"),
    "a helper": ("world.py", "helper(): return 1.0"),
    "a base class": ("world.py", "inherited(self): return 1.0"),
    "a property": ("world.py", "derived(self): return 1.0"),
    "a callback's constant": ("world.py", "ON_HOST = 1.0"),
    "a module beside it": ("neighbour.py", "1.0"),
    "a file read at import": ("early.txt", "1.0"),
    "a file read in a callback": ("host.txt", "1.0"),
    "a file read in the step": ("late.txt", "1.0"),
}
BRIEF = {"seeds": 1, "steps": 2, "reports": 1, "evaluation_episodes": 1}
FACTOR = 1.0


def written(folder, edit=None):
    folder.mkdir(exist_ok=True)
    for name, text in FILES.items():
        changed = edit is not None and EDITS[edit][0] == name
        (folder / name).write_text(text.replace(EDITS[edit][1], EDITS[edit][1][:-3] + "2.0") if changed else text)
    return f"{folder}/world.py:World"


def returns(*arguments, **options):
    return rl.sweep(*arguments, **BRIEF | options).table()["return"].tolist()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("code")
    assert returns("random", written(folder), out=folder / "study") == [1]
    return folder


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_never_gets_old_results(edit, saved):
    with pytest.raises(rl.InputError, match="your code or its data has changed"):
        returns("random", written(saved, edit), out=saved / "study")
    with pytest.raises(rl.InputError, match="class as it was"):
        rl.load(saved / "study").best().evaluate()


@pytest.mark.slow
def test_a_new_comment_and_another_process_keep_the_study(saved):
    name = written(saved)
    (saved / "world.py").write_text(WORLD.replace("a comment", "more\n\n") + "\ndef unused(): pass\n")
    program = f"import jaxrl as rl; rl.sweep('random', {name!r}, **{BRIEF}, out={str(saved / 'study')!r})"
    subprocess.run([sys.executable, "-c", program], check=True, env=os.environ | {"PYTHONHASHSEED": "7"})


def test_two_files_with_one_name_are_two_tasks(tmp_path):
    names = [written(tmp_path / "first"), written(tmp_path / "second", "a module beside it")]
    table = rl.sweep("random", [*names, names[0]], **BRIEF).table()
    assert table["return"].tolist() == [1, 2, 1] and table.best.tolist() == [True, True, False]


def test_a_file_hides_no_module(tmp_path):
    written(tmp_path)
    rl.env(f"{(tmp_path / 'world.py').rename(tmp_path / 'json.py')}:World")
    assert sys.modules["json"] is json


@jax.jit
def factor():
    return FACTOR


@rl.struct
class Scaled(Forever):
    def step(self, key, state, action):
        return state, factor(), True

    def mdp(self):
        one = jnp.ones((1, 2, 1))
        return rl.MDP(jnp.zeros((1, 2, 1), int), one, FACTOR * one, one > 0, jnp.ones(1), self.discount)


@rl.struct
class Stubborn(UpperConfidence):
    def policy(self, state, obs):
        return int(FACTOR) - 1


@rl.struct
class Coin:
    def sample(self, key):
        return int(FACTOR) - 1

    @property
    def mode(self):
        return self.sample(None)


@rl.struct
class Tossing(UpperConfidence):
    def policy(self, state, obs):
        return Coin()


@pytest.mark.slow
def test_an_edit_in_a_running_program_reaches_every_function(monkeypatch):
    def features(obs):
        return jnp.array([FACTOR])

    def chosen(obs):
        return int(FACTOR)

    agent = rl.agents.TD(policy="random", learning_rate=1.0, approximator=rl.approximators.Linear(features))
    calls = [
        lambda: returns("random", Scaled())[0],
        lambda: rl.solve(Scaled()).start_value,
        lambda: rl.train(jax.random.key(0), "random", Scaled(), steps=1).returns[0],
        lambda: rl.rollout(Scaled(), "random", episodes=1).reward[0],
        lambda: rl.rollout("4x3", chosen, episodes=1).action[0],
        lambda: rl.sweep(agent, Forever(), **BRIEF | {"steps": 1}).best().state.u.function.weights[0, 0],
        lambda: 1 + rl.sweep(Tossing(), Forever(), **BRIEF).best().policy(0),
        lambda: 1 + rl.sweep(Stubborn(), Forever(), **BRIEF).best().policy(0),
    ]
    for call in calls:
        for value in 1.0, 2.0:
            monkeypatch.setitem(globals(), "FACTOR", value)
            assert call() == value


def test_unchanged_code_compiles_once(compilations):
    # The first call may find programs left from other values of FACTOR.
    for _ in range(2):
        returns(Stubborn(), Scaled())
    compilations.clear()
    returns(Stubborn(bonus=2.0), Scaled(discount=0.5))
    assert not compilations


def test_what_is_compiled_ahead_is_what_the_training_uses(monkeypatch, compilations):
    preparations = Pool._preparations

    def prepare_at_once(*arguments):
        # Left to themselves, the threads race to decide who compiles what.
        with jax.enable_x64(False), jax.default_device(jax.local_devices()[0]):
            for task in preparations(*arguments):
                task()
        return []

    monkeypatch.setattr("jaxrl.engine.devices.workers", lambda: jax.local_devices()[:1] * 2)
    monkeypatch.setattr("jaxrl.engine.pool._is_first_of_its_kind", lambda job: True)
    for prepare in lambda *_: [], prepare_at_once:
        monkeypatch.setattr(Pool, "_preparations", prepare)
        compilations.clear()
        returns(Stubborn(), Scaled())
    assert not compilations


def test_a_global_with_a_fields_name_is_no_edit(monkeypatch, compilations):
    for value in 1.0, 2.0:
        monkeypatch.setattr("toys.bonus", value, raising=False)
        compilations.clear()
        rl.train(jax.random.key(0), UpperConfidence(bonus=value), Forever(), steps=2)
    assert not compilations


@pytest.mark.slow
def test_an_edited_policy_is_not_served_as_the_saved_one(tmp_path, monkeypatch):
    rl.sweep(Stubborn(), Forever(), **BRIEF, out=tmp_path)
    assert rl.load(tmp_path).best().policy(0) == 0
    monkeypatch.setitem(globals(), "FACTOR", 2.0)
    with pytest.raises(rl.InputError, match="no longer computes"):
        rl.load(tmp_path).best()
    with pytest.warns(UserWarning, match="no longer computes"):
        assert rl.load(tmp_path, using=[Stubborn]).best().policy(0) == 1


def test_functions_that_share_a_name_are_told_apart(tmp_path):
    functions = [lambda obs: jnp.ones(1), lambda obs: jnp.ones(2)]
    axes = {"approximator": list(map(rl.approximators.Linear, functions))}
    study = rl.sweep("q-learning", Forever(), axes, **BRIEF, out=tmp_path)
    loaded = rl.load(tmp_path, using=functions)
    for row in 0, 1:
        np.testing.assert_array_equal(*(each.run_at(row, 0).policy.utility(0) for each in (study, loaded)))


@pytest.mark.parametrize(
    ("lines", "wanted"),
    [
        ('env = "shaped:map.txt"\nSteps = 500\n[fields]\nSlip = 0', [1]),
        ('env = "4x3"\nsteps = 500\n[fields]\nenv = ["map.txt"]\nslip = 0', [1]),
        ('env = "world.py:World"\nsteps = 2\n[fields]\nPay = [1.0, 3.0]', [1, 3]),
        ('env = "world:World"\nsteps = 2', [1]),
    ],
)
@pytest.mark.slow
def test_a_study_files_paths_are_from_its_folder(lines, wanted, jaxrl, tmp_path, monkeypatch):
    written(tmp_path / "work")
    written(tmp_path, "a constant")
    (tmp_path / "map.txt").write_text("S +100")
    (tmp_path / "work/map.txt").write_text("S +1")
    (tmp_path / "work/study.toml").write_text(f'agent = "q-learning"\nseeds = 1\nout = "out"\n{lines}')
    for folder, path in (tmp_path, "work/study.toml"), (tmp_path / "work", "study.toml"):
        monkeypatch.chdir(folder)
        assert [row["return"] for row in json.loads(jaxrl(f"sweep {path} --json"))] == wanted


def test_a_study_file_never_falls_back_on_the_current_folder(jaxrl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "work").mkdir()
    (tmp_path / "map.txt").write_text("S +100")
    (tmp_path / "work/study.toml").write_text('agent = "random"\nenv = "map.txt"\nsteps = 2')
    assert "No such file" in jaxrl("sweep work/study.toml", status=2)
