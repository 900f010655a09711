"""Saving and loading studies."""

import csv
import dataclasses
import functools
import importlib.metadata
import io
import json
import os
import platform
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl.apprenticeship.inverse import InverseAgent
from jaxrl.core import files
from jaxrl.core.errors import InputError
from jaxrl.engine import identity
from jaxrl.engine.budget import Budget
from jaxrl.engine.results import Arrays, RunOptions, section
from jaxrl.study import tasks
from jaxrl.study.archives import NPZ_ERRORS, load_arrays, save_arrays
from jaxrl.study.checkpoints import Checkpoints
from jaxrl.study.configuration import Configuration
from jaxrl.study.encoding import Decoder, Encoder
from jaxrl.study.folder import (
    ARRAYS,
    CARRIES,
    DATA,
    MANIFEST,
    TABLE,
    Description,
    Folder,
    Manifest,
    Writer,
    differences,
    new_manifest,
)
from jaxrl.study.gathering import gathered
from jaxrl.study.migration import migrated, migrated_leaves
from jaxrl.study.plan import Plan, Stored
from jaxrl.study.results import FreshRuns, Results
from jaxrl.study.space import Axis, SearchSpace
from jaxrl.study.statistics import UNBOUNDED

_PLAIN_NAME = re.compile(r"[A-Za-z_][\w.]*", re.ASCII)
# NetCDF 3 counts a variable's bytes in an int32.
_MAX_IN_NETCDF_3 = 2**31 - 4
# It has neither booleans nor 64-bit integers.
_STORED_AS = {"finished": (np.int8, bool), "steps": (float, np.int64), "diverged_at": (float, np.int64)}


def _described_budget(budget: Budget) -> dict[str, Any]:
    described: dict[str, Any] = {"unit": budget.unit, "total": budget.total, "reports": budget.reports}
    if budget.uneven_marks:
        described["marks"] = list(budget.uneven_marks)
    if budget.kept_spacing:
        described["spacing"] = str(budget.kept_spacing)
    return described


def budget_in(manifest: Manifest) -> Budget:
    stored = manifest["study"]["budget"]
    spacing = Fraction(stored["spacing"]) if "spacing" in stored else None
    return Budget(stored["unit"], stored["total"], stored["reports"], tuple(stored.get("marks", ())), spacing)


def description(plan: Plan, encode: Encoder) -> Description:
    """Everything that decides the results. Two studies are the same if this is."""
    run_options = plan.run_options
    seeds = run_options.seeds
    return {
        "seeds": {"range": [seeds.start, seeds.stop, seeds.step]} if isinstance(seeds, range) else list(seeds),
        "budget": _described_budget(run_options.budget),
        "backend": run_options.backend,
        "evaluation_episodes": run_options.evaluation_episodes,
        "watch": list(run_options.watch),
        "keep_buffers": run_options.keep_buffers,
        "axes": [{"name": axis.name, "columns": encode(dict(axis.columns))} for axis in plan.labels.axes],
        "values": encode([dict(axis.columns) for axis in plan.space.axes]),
        "agent": encode(plan.base.agent),
        "env": encode(plan.base.env),
        "float64": plan.float64,
        "code": plan.code,
        "start_from": plan.start_hash,
    }


@functools.cache
def _installed_versions() -> dict[str, str]:
    """To read them takes longer than a small sweep's training."""
    return {name: importlib.metadata.version(name) for name in ("jaxrl", "jax", "jaxlib")}


def notes(widths: Sequence[int] = ()) -> dict[str, Any]:
    """Where and how a study ran. `widths` are those of each group's chunks."""
    return {
        "versions": _installed_versions() | {"python": platform.python_version()},
        "release": identity.of_release(),
        "tracer": identity.of_tracer(),
        "device": jax.local_devices()[0].device_kind,
        "devices": jax.device_count(),
        "tile_widths": list(widths),
    }


def as_csv(columns: Mapping[str, Sequence[Any]]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    cells = [column.tolist() if isinstance(column, np.ndarray) else column for column in columns.values()]
    for row in [columns, *zip(*cells, strict=True)]:
        writer.writerow([files.as_plain_text(cell) if isinstance(cell, str) else cell for cell in row])
    return text.getvalue().encode()


def _stored_name(name: str, number: int, kind: str) -> str:
    """NetCDF 3 takes few characters in a name. The attribute `long_name` has the true one."""
    if name.startswith("utility "):
        return f"watched_{number}"
    return name if _PLAIN_NAME.fullmatch(name) else f"{kind}_{number}"


def _write_netcdf(study: Results, path: Path) -> None:
    import xarray as xr

    budget = study.run_options.budget
    dims = "configuration", "seed", budget.unit
    arrays = study.curves | study.finals
    arrays |= {name: arrays[name].astype(kind) for name, (kind, _) in _STORED_AS.items()}
    variables = {
        _stored_name(name, number, "measure"): (dims[: array.ndim], array, {"long_name": name})
        for number, (name, array) in enumerate(arrays.items())
    }
    settings = {
        _stored_name(name, number, "field"): ("configuration", _text_or_floats(values), {"long_name": name})
        for number, (name, values) in enumerate(study.space.columns().items())
    }
    coordinates = {
        **settings,
        "seed": np.asarray(study.run_options.seeds, float),
        budget.unit: budget.marks.astype(float),
    }
    fits_netcdf_3 = max(array.nbytes for array in arrays.values()) <= _MAX_IN_NETCDF_3
    xr.Dataset(variables, coordinates).to_netcdf(path, engine="scipy" if fits_netcdf_3 else "h5netcdf")


def _read_netcdf(path: Path) -> Arrays:
    import xarray as xr

    with path.open("rb") as file:
        engine: Any = "scipy" if file.read(3) == b"CDF" else "h5netcdf"
    variables = xr.load_dataset(path, engine=engine).data_vars.values()
    arrays = {each.attrs["long_name"]: each.values for each in variables}
    arrays = {name: array.astype(array.dtype.newbyteorder("="), copy=False) for name, array in arrays.items()}
    return arrays | {name: arrays[name].astype(kind) for name, (_, kind) in _STORED_AS.items()}


def _text_or_floats(values: list[Any]) -> np.ndarray:
    if any(isinstance(value, str | bool) for value in values):
        return np.array(list(map(str, values)), object)
    return np.array(values, float)


def table_writer(study: Results) -> Writer:
    return lambda path: path.write_bytes(as_csv(study.summary))


def _outline_to_store(study: Results) -> tuple[dict[str, Any], Arrays]:
    """What is known of a study before it runs, beyond its description: entries for its manifest, and arrays."""
    if (stored := study.plan.stored) is None:
        encode = Encoder()
        description(study.plan, encode)
        spaces = encode(study.plan.spaces(study.places))
        given = encode.arrays
    else:
        spaces = stored.manifest["spaces"]
        given = stored.decoder.arrays
    arrays = {f"given/{name}": array for name, array in given.items()}
    arrays |= {"places": study.places, "tasks": study.tasks.numbers, "bounds": study.bounds}
    return {"spaces": spaces, "task_axes": study.tasks.axes, "metrics": Encoder()(study.metrics)}, arrays


def begin(folder: Folder, manifest: Manifest, outline: Results, leaf_names: list[list[str]]) -> None:
    """Make this the folder's unfinished study, with all that a reader needs beside its checkpoints."""
    entries, arrays = _outline_to_store(outline)
    Checkpoints(folder.checkpoints, manifest).write_outline(arrays)
    folder.begin(manifest | entries | {"leaves": leaf_names})


def complete(folder: Folder, manifest: Manifest, study: Results, carries: Arrays) -> None:
    """Make this the folder's finished study. `carries` may be empty."""
    entries, arrays = _outline_to_store(study)
    if study.fresh_runs is not None:
        fresh_runs = study.fresh_runs
        arrays |= {
            "retrial/row": np.array(fresh_runs.row),
            "retrial/seeds": fresh_runs.seeds,
            "retrial/scores": fresh_runs.scores,
        }
        arrays |= {f"retrial/objectives/{name}": values for name, values in fresh_runs.objectives.items()}
    for group, leaves in enumerate(study.learned):
        arrays |= {f"learned/{group}/{name}": leaf for name, leaf in leaves.items()}
    entries["backends"] = [study.backends[config] for config in np.unique(study.places[:, 0], return_index=True)[1]]
    entries["objective"] = study.objective
    writers: dict[str, Writer] = {DATA: functools.partial(_write_netcdf, study), TABLE: table_writer(study)}
    if carries:
        writers[CARRIES] = functools.partial(save_arrays, carries)
    manifest = {name: value for name, value in manifest.items() if name != "leaves"}
    folder.complete(manifest | entries, writers, arrays)


def refresh(folder: Folder, study: Results) -> None:
    """Give the folder's finished study the objective of `study`, which has the same results, and any lost file."""
    manifest = folder.manifest()
    if study.objective != manifest.get("objective"):
        # The table goes first, so that a process killed here leaves none that is ranked by the old objective.
        if folder.has_file(manifest, TABLE):
            (folder.path / TABLE).unlink()
        files.write(folder.path / MANIFEST, json.dumps(manifest | {"objective": study.objective}, indent=1).encode())
    folder.mend(table_writer(study))


def require_same(folder: Folder, described: Description, manifest: Manifest) -> None:
    differing = differences(described, manifest)
    if differing == ["code"]:
        raise changed_code_error(folder)
    if differing:
        raise folder.refusal(f"it differs in {', '.join(differing)}")


def changed_code_error(folder: Folder) -> InputError:
    return folder.refusal(
        "your code or its data has changed, or jaxrl or JAX has and so they cannot be compared",
        "Give another folder. `jaxrl report` and `load` still open this one.",
    )


def save(study: Results, path: str | os.PathLike[str]) -> None:
    if not study.complete:
        raise InputError("This study is unfinished. Give sweep an `out` folder to keep and resume such a one.")
    folder = Folder(path)
    if (stored := study.plan.stored) is None:
        described = description(study.plan, Encoder())
        origin = notes()
    else:
        described = stored.description
        origin = {name: stored.manifest.get(name) for name in notes()}
    with folder.writing():
        if folder.has_results_of(described):
            refresh(folder, study.with_objective(study.objective or folder.manifest().get("objective")))
            return
        earlier = folder.unfinished() or folder.finished()
        if earlier is not None:
            require_same(folder, described, earlier)
        folder.refuse_foreign_files()
        complete(folder, new_manifest(described, origin, earlier), study, carries={})


def _plan(manifest: dict[str, Any], decode: Decoder) -> Plan:
    stored = migrated(manifest)
    labels = SearchSpace(tuple(Axis(axis["name"], decode(axis["columns"])) for axis in stored["axes"]))
    values = zip(labels.axes, decode(stored["values"]), strict=True)
    run_options = RunOptions(
        seeds=range(*stored["seeds"]["range"]) if isinstance(stored["seeds"], dict) else tuple(stored["seeds"]),
        budget=budget_in(manifest),
        backend=stored["backend"],
        evaluation_episodes=stored["evaluation_episodes"],
        watch=tuple(stored["watch"]),
        keep_buffers=stored["keep_buffers"],
    )
    return Plan(
        Configuration(decode(stored["agent"]), decode(stored["env"])),
        SearchSpace(tuple(Axis(axis.name, columns) for axis, columns in values)),
        labels,
        run_options,
        stored["code"],
        stored["float64"],
        Stored(stored, manifest, decode),
        stored.get("start_from"),
    )


def _outline(manifest: Manifest, arrays: Arrays, using: Iterable[Any]) -> Results:
    """A stored study without the results of its runs."""
    decode = Decoder(section(arrays, "given"), using)
    plan = _plan(manifest, decode)
    places = arrays["places"]
    if manifest["format"] == 1:
        # It kept neither of these.
        study_tasks = tasks.find(plan.base, plan.space)
        bounds = np.tile(UNBOUNDED, (len(places), 1))
    else:
        study_tasks = tasks.Tasks(arrays["tasks"], tuple(manifest["task_axes"]))
        bounds = arrays["bounds"]
    # In format 1, only inverse RL had metrics of jaxrl's own.
    metrics = decode(manifest["metrics"]) if "metrics" in manifest else InverseAgent.metrics
    return Results(plan, {}, {}, [], places, [], study_tasks, bounds, metrics, objective=manifest.get("objective"))


def load_finished(folder: Folder, manifest: Manifest, using: Iterable[Any] = ()) -> Results:
    arrays = load_arrays(folder.checked(manifest, ARRAYS))
    outline = _outline(manifest, arrays, using)
    variables = _read_netcdf(folder.checked(manifest, DATA))
    learned = [section(arrays, f"learned/{group}") for group in range(len(manifest["backends"]))]
    if manifest["format"] == 1:
        assert outline.plan.stored is not None
        learned = list(map(migrated_leaves, learned, outline.plan.stored.decoder(manifest["spaces"])))
    fresh_runs = None
    if fresh := section(arrays, "retrial"):
        fresh_runs = FreshRuns(int(fresh["row"]), fresh["seeds"], fresh["scores"], section(fresh, "objectives"))
    return dataclasses.replace(
        outline,
        curves={name: array for name, array in variables.items() if array.ndim == 3},
        finals={name: array for name, array in variables.items() if array.ndim == 2},
        backends=[tuple(manifest["backends"][group]) for group in outline.places[:, 0]],
        learned=learned,
        fresh_runs=fresh_runs,
    )


def load_outline(checkpoints: Checkpoints, using: Iterable[Any]) -> Results:
    """Of an unfinished study."""
    try:
        arrays = checkpoints.read_outline()
    except NPZ_ERRORS:
        raise InputError(
            f"The study is unfinished, and {checkpoints.path} cannot be read. Run the same sweep again to finish it."
        ) from None
    return _outline(checkpoints.manifest, arrays, using)


def _load(folder: Folder, using: Sequence[Any]) -> Results:
    manifest = folder.manifest()
    if "files" in manifest:
        return load_finished(folder, manifest, using)
    # The manifest of a study that is growing lies among its checkpoints.
    checkpoints = Checkpoints(folder.checkpoints if folder.checkpoints.exists() else folder.path, manifest)
    outline = load_outline(checkpoints, using)
    return gathered(outline, manifest["leaves"], checkpoints.saved(with_carry=False))


def load(path: str | os.PathLike[str], using: Iterable[Any] = ()) -> Results:
    """It takes no lock and writes nothing. If a writer moved the files meanwhile, it reads them again."""
    folder = Folder(path)
    using = list(using)
    while True:
        before = folder.stamp()
        try:
            study = _load(folder, using)
        except (*NPZ_ERRORS, OSError):
            if folder.stamp() == before:
                raise
        else:
            if folder.stamp() == before:
                break
    if folder.finished() and folder.unfinished():
        warnings.warn(
            f"The study in {path} has begun to grow, and this is what it was before. "
            f"For the larger one so far, open {folder.checkpoints}.",
            stacklevel=3,
        )
    return study
