"""Saving and loading studies."""

import csv
import dataclasses
import importlib.metadata
import io
import os
import platform
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxrl.core.errors import InputError
from jaxrl.core.files import as_plain_text
from jaxrl.engine.budget import Budget
from jaxrl.engine.results import Arrays, Procedure, section
from jaxrl.study import encoding
from jaxrl.study.folder import Folder, packed, unpacked
from jaxrl.study.plan import Plan
from jaxrl.study.space import Axis, Configuration, SearchSpace

if TYPE_CHECKING:
    from jaxrl.study.results import Study

# NetCDF 3 has neither booleans nor 64-bit integers.
_STORED_AS = {"finished": (np.int8, bool), "steps": (float, np.int64), "diverged_at": (float, np.int64)}


def description(plan: Plan, arrays: Arrays) -> dict[str, Any]:
    """Everything that decides the results. Two studies are the same if this is."""
    procedure = dataclasses.asdict(dataclasses.replace(plan.procedure, seeds=()))
    seeds = plan.procedure.seeds
    return procedure | {
        "seeds": {"range": [seeds.start, seeds.stop, seeds.step]} if isinstance(seeds, range) else list(seeds),
        "axes": [
            {"name": axis.name, "columns": encoding.encode(dict(axis.columns), arrays)} for axis in plan.labels.axes
        ],
        "values": encoding.encode([dict(axis.columns) for axis in plan.space.axes], arrays),
        "agent": encoding.encode(plan.base.agent, arrays),
        "env": encoding.encode(plan.base.env, arrays),
        "float64": bool(jax.config.read("jax_enable_x64")),
    }


def notes(widths: Sequence[int] = ()) -> dict[str, Any]:
    versions = {name: importlib.metadata.version(name) for name in ("jaxrl", "jax", "jaxlib")}
    machine = {"device": jax.local_devices()[0].device_kind, "devices": jax.device_count()}
    return {"versions": versions | {"python": platform.python_version()}, **machine, "tile_widths": list(widths)}


def as_csv(columns: Mapping[str, Sequence[Any]]) -> bytes:
    text = io.StringIO()
    rows = [
        columns,
        *zip(
            *(np.asarray(each).tolist() if isinstance(each, np.ndarray) else each for each in columns.values()),
            strict=True,
        ),
    ]
    csv.writer(text, lineterminator="\n").writerows(
        [as_plain_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
    )
    return text.getvalue().encode()


def _netcdf(study: "Study") -> bytes:
    import xarray as xr

    budget = study.procedure.budget
    dims = "configuration", "seed", budget.unit
    variables = {
        f"watched_{number}" if name.startswith("utility ") else name: (
            dims[: array.ndim],
            array.astype(_STORED_AS[name][0]) if name in _STORED_AS else array,
            {"long_name": name},
        )
        for number, (name, array) in enumerate((study.curves | study.finals).items())
    }
    settings = {name: ("configuration", _plain(values)) for name, values in study.space.columns().items()}
    coordinates = {
        **settings,
        "seed": np.asarray(study.procedure.seeds, float),
        budget.unit: budget.marks.astype(float),
    }
    return bytes(xr.Dataset(variables, coordinates).to_netcdf(engine="scipy"))


def _plain(values: list[Any]) -> np.ndarray:
    return (
        np.array(list(map(str, values)), object)
        if any(isinstance(value, str | bool) for value in values)
        else np.array(values, float)
    )


def save(study: "Study", path: str | os.PathLike[str]) -> None:
    if not study.complete:
        raise InputError("This study was interrupted. Give sweep an `out` folder to keep and resume an unfinished one.")
    folder, arrays = Folder(path), dict[str, np.ndarray]()
    described, spaces = study.plan.stored or (description(study.plan, arrays), None)
    if "files" in folder.open(described, notes()):
        return
    spaces = spaces or encoding.encode(study.plan.spaces(study.places), arrays)
    arrays = {f"given/{name}": array for name, array in (arrays | study.plan.arrays).items()} | {"places": study.places}
    arrays |= {
        f"learned/{group}/{name}": leaf for group, leaves in enumerate(study.learned) for name, leaf in leaves.items()
    }
    contents = {"data.nc": _netcdf(study), "table.csv": as_csv(study.summary), "arrays.npz": packed(arrays)}
    backends = [study.backends[config] for config in np.unique(study.places[:, 0], return_index=True)[1]]
    folder.complete(contents, {"backends": backends, "spaces": spaces})


def load(path: str | os.PathLike[str], using: Iterable[Any] = ()) -> "Study":
    import xarray as xr

    from jaxrl.study.results import Study

    folder = Folder(path)
    manifest = folder.manifest()
    if "files" not in manifest:
        raise InputError(f"The study in {path} is unfinished. Run the same sweep again to finish it.")
    arrays, stored = unpacked(folder.content(manifest, "arrays.npz")), manifest["study"]
    given, using = section(arrays, "given"), list(using)

    def decoded(node: Any) -> Any:
        return encoding.decode(node, given, using)

    seeds = range(*stored["seeds"]["range"]) if isinstance(stored["seeds"], dict) else tuple(stored["seeds"])
    options = stored["backend"], stored["evaluation_episodes"], tuple(stored["watch"]), stored["keep_buffers"]
    labels = SearchSpace(tuple(Axis(axis["name"], decoded(axis["columns"])) for axis in stored["axes"]))
    space = SearchSpace(
        tuple(Axis(axis.name, columns) for axis, columns in zip(labels.axes, decoded(stored["values"]), strict=True))
    )
    plan = Plan(
        Configuration(decoded(stored["agent"]), decoded(stored["env"])),
        space,
        labels,
        Procedure(seeds, Budget(**stored["budget"]), *options),
        stored=(stored, manifest["spaces"]),
        arrays=given,
    )
    data = xr.load_dataset(io.BytesIO(folder.content(manifest, "data.nc")), engine="scipy")
    values = {
        each.attrs["long_name"]: each.values.astype(each.dtype.newbyteorder("=")) for each in data.data_vars.values()
    }
    values |= {name: values[name].astype(kind) for name, (_, kind) in _STORED_AS.items()}
    curves, finals = ({name: array for name, array in values.items() if array.ndim == ndim} for ndim in (3, 2))
    learned = [section(arrays, f"learned/{group}") for group in range(len(manifest["backends"]))]
    backends = [tuple(manifest["backends"][group]) for group in arrays["places"][:, 0]]
    return Study(plan, curves, finals, backends, arrays["places"], learned)
