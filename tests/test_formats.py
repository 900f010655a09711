"""What earlier releases stored still opens, whole."""

import dataclasses
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import stored_changed
import stored_studies
from test_storage import assert_same

import jaxrl as rl
from jaxrl.core import fields, paths
from jaxrl.study import encoding, migration, schema

STORED = Path(__file__).parent / "stored"
# These are worked out afresh: within each task, and with no interval where the seeds agree.
DERIVED = ["best", "tied", "return_low", "return_high"]
NEWER_THAN_FORMAT_1 = {"conv", "dyna-q", "gru", "pqn", "td-gammon", "samuel", "alphazero", "cfr", "sac", "td3", "ucb"}


@pytest.fixture(scope="module")
def format_1(tmp_path_factory):
    folder = tmp_path_factory.mktemp("format-1")
    shutil.unpack_archive(STORED / "every-kind-format-1.zip", folder)
    return folder


def assert_has_its_table(study, folder):
    stored, table = pd.read_csv(folder / "table.csv", keep_default_na=False, na_values="nan"), study.table()
    same = [name for name in stored if name not in (*DERIVED, *study.space.names)]
    pd.testing.assert_frame_equal(table[same], stored[same], check_dtype=False)
    if "return_low" in stored and (varied := ~table.seeds_agree & (table.runs > 1)).any():
        assert np.all(table.return_low[varied] >= stored.return_low[varied] - 1e-9)


@pytest.mark.parametrize("name", stored_studies.NAMES)
def test_every_kind_of_study_in_format_1_opens_and_acts_as_before(name, format_1, tmp_path):
    if name == "gymnax":
        pytest.importorskip("gymnax")
    study = rl.load(format_1 / name, using=stored_studies.USING)
    assert_has_its_table(study, format_1 / name)
    study.save(tmp_path)
    again = rl.load(tmp_path, using=stored_studies.USING)
    assert_same(again, study)
    expected = json.loads((format_1 / f"{name}.json").read_text())
    for found, before in zip(stored_studies.conducts(again), expected, strict=True):
        assert found.keys() == before.keys()
        if name.startswith("dqn"):
            # Its state has gained a unit of reward, which was 1.
            before["sums"] = sorted([*before["sums"], 1])
        for kind in before:
            np.testing.assert_allclose(found[kind], before[kind], rtol=1e-4, atol=1e-5, err_msg=kind)
    decoded = encoding.contents([study.plan.base, [axis.columns for axis in study.plan.space.axes]])
    assert not [each for each in decoded if isinstance(each, encoding.Absent)]


@pytest.mark.parametrize("name", stored_changed.STUDIES)
@pytest.mark.slow
def test_agents_that_have_changed_since_format_1_act_as_before_and_train_further(name, tmp_path):
    shutil.unpack_archive(STORED / "changed-format-1.zip", tmp_path)
    rl.load(tmp_path / name).save(tmp_path / "again")
    run = rl.load(tmp_path / "again").run()
    _, env, observations, _ = stored_changed.STUDIES[name]
    expected = np.load(tmp_path / f"{name}.npy")
    assert np.ptp(expected) > 0.5
    np.testing.assert_allclose(run.policy.utility(observations), expected, rtol=1e-5)
    assert not rl.train(jax.random.key(0), run.agent, env, steps=20, start_from=run).diverged


def test_the_stored_studies_cover_every_agent(format_1):
    text = "".join(path.read_text() for path in format_1.glob("*/study.json"))
    for name, kind in (rl.agents.NAMES | rl.approximators.choice.NAMES | rl.exploration.NAMES).items():
        is_stored = f'"type": "{schema.BY_CLASS[kind].name}"' in text or f'"{name}"' in text
        assert is_stored == (name not in NEWER_THAN_FORMAT_1), name


@pytest.mark.slow
def test_training_goes_on_from_the_buffers_of_format_1(format_1):
    run = rl.load(format_1 / "dqn-with-buffers").run()
    batch = run.state.replay.sample(jax.random.key(0), 100)
    model = jax.device_get(rl.env("4x3").mdp())
    taken = np.asarray(batch.obs.value), np.asarray(batch.action)
    is_outcome = (model.successors[taken] == np.asarray(batch.next_obs.value)[:, None]) & (
        model.probabilities[taken] > 0
    )
    assert is_outcome.any(axis=1).all() and len(set(taken[0])) > 1
    later = rl.train(jax.random.key(1), run.agent, "4x3", steps=10, start_from=run, keep_buffers=True).state
    assert later.online.moments.data[0].count == run.state.online.moments.data[0].count + 1 > 50


@pytest.mark.slow
def test_a_study_stored_in_format_1_opens_whole(jaxrl, tmp_path):
    folder = shutil.copytree(STORED / "format-1", tmp_path / "study")
    study = rl.load(folder)
    assert_has_its_table(study, folder)
    assert study.table().groupby("slip").best.sum().tolist() == [1, 1]
    for row in range(len(study.table())):
        run = study.run_at(row, 1)
        loss = rl.solve(run.env).start_value - run.evaluate().start_value
        assert loss == pytest.approx(study.curves["policy_loss"][row, 1, -1], abs=1e-5)
    assert len(json.loads(jaxrl(f"report {folder} --json"))) == len(study.table())


@pytest.mark.slow
def test_the_same_call_finds_or_mends_a_study_in_format_1(tmp_path, compilations):
    folder = shutil.copytree(STORED / "format-1", tmp_path / "study")
    call = {"agent": ["q-learning", "sarsa"], "env": "4x3", "axes": {"slip": [0.1, 0.2]}, "seeds": 2, "steps": 5000}
    stored = rl.load(folder)
    assert_same(rl.sweep(**call, out=folder), stored)
    assert "jit(advance)" not in compilations
    (folder / "data.nc").unlink()
    rl.sweep(**call, out=folder)
    assert_same(rl.load(folder), rl.sweep(**call))


def test_an_unfinished_study_in_format_1_is_finished(tmp_path):
    folder = shutil.copytree(STORED / "unfinished-format-1", tmp_path / "study")
    call = {
        "agent": "q-learning",
        "env": "4x3",
        "axes": {"epsilon": [0.1, 0.3]},
        "seeds": 2,
        "steps": 400,
        "reports": 4,
    }
    with pytest.warns(UserWarning, match="another release"):
        rl.sweep(**call, out=folder)
    assert_same(rl.load(folder), rl.sweep(**call))


def test_format_1_cannot_vouch_for_the_users_code(format_1):
    with pytest.raises(rl.InputError, match="cannot be compared"):
        rl.sweep(
            stored_studies.UpperConfidence(),
            stored_studies.Bandit(),
            {"bonus": [0.5, 1.0]},
            seeds=2,
            steps=1024,
            reports=2,
            evaluation_episodes=2,
            out=format_1 / "own-agent",
        )


@pytest.mark.parametrize("record", schema.BY_NAME.values(), ids=schema.BY_NAME)
def test_the_schema_has_every_field(record):
    is_dataclass = dataclasses.is_dataclass(record.kind)
    names = [spec.name for spec in dataclasses.fields(record.kind)] if is_dataclass else record.kind._fields
    assert sorted([*record.attributes.values(), *record.unstored]) == sorted(names)


def test_a_renamed_class_and_attribute_keep_their_stored_names(monkeypatch):
    @rl.struct
    class OptimiserState:
        weights: object
        moments: object

    record = schema.Record("Descent", OptimiserState, {"parameters": "weights", "moments": "moments"})
    monkeypatch.setitem(schema.BY_NAME, "Descent", record)
    monkeypatch.setitem(schema.BY_CLASS, OptimiserState, record)
    stored = {"type": "Descent", "fields": {"parameters": [1, 2], "moments": None}}
    assert encoding.Decoder({})(stored) == OptimiserState([1, 2], None)
    assert encoding.Encoder()(OptimiserState([1, 2], None)) == stored
    assert encoding.leaf_names(OptimiserState([1, 2], None)) == [".parameters[0]", ".parameters[1]"]


def test_every_named_component_is_read_back_as_itself():
    things = [*map(rl.agent, rl.agents.NAMES), *map(rl.env, rl.envs.NAMES)]
    domains = [fields.declaration(spec).domain for thing in things for _, spec, _ in paths.walk(thing)]
    things += [make() for domain in domains if isinstance(domain, fields.Part) for make in domain.names.values()]
    assert rl.approximators.Table() in things
    for thing in things:
        encode = encoding.Encoder()
        text = json.dumps(encode(thing))
        assert encoding.Decoder(encode.arrays)(json.loads(text)) == thing


def test_actor_critics_former_rates_become_none_only_where_none_means_them(format_1):
    assert rl.load(format_1 / "actor-critic").run().agent == rl.agent("actor-critic")
    manifest = json.loads((format_1 / "actor-critic" / "study.json").read_text())
    manifest["study"]["agent"]["fields"]["approximator"] = {"type": "MLP", "fields": {}}
    assert migration.migrated(manifest)["agent"]["fields"]["critic_rate"] == 0.06
