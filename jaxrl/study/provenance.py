"""What it takes to run a study again: its axes, its fixed settings, its options and its versions, as tables."""

from collections.abc import Iterator

import numpy as np

from jaxrl.core import paths
from jaxrl.core.errors import InputError
from jaxrl.study import labels, storage
from jaxrl.study.configuration import EVALUATION_ENV
from jaxrl.study.results import Results
from jaxrl.study.tasks import codes

_MAX_VALUES_LISTED = 12
_MAX_CHARACTERS = 400


def _listed(texts: list[str], count: int) -> str:
    return ", ".join(texts) + (f", … ({count:,} in all)" if count > len(texts) else "")


def _rows_for_values(study: Results, field: str) -> tuple[list[int], int]:
    """A configuration for each of the first few values of a field, and the number of all its values."""
    if field not in study.space.names:
        return [0], 1
    _, rows = np.unique(codes(study.summary[field]), return_index=True)
    return rows[:_MAX_VALUES_LISTED].tolist(), len(rows)


def values_of(study: Results, field: str) -> str:
    """Those of an axis, or the name of the study's one "agent" or "env"."""
    if field not in study.space.names:
        return labels.name_of(getattr(study.plan.base, field))
    rows, count = _rows_for_values(study, field)
    names = labels.Labels(study)
    return _listed([names.value(field, row) for row in rows], count)


def axes(study: Results) -> dict[str, str]:
    return {field: values_of(study, field) for field in study.space.names}


def fixed_settings(study: Results) -> dict[str, str]:
    """For each agent and each environment, all the fields that do not vary."""
    names = labels.Labels(study)
    by_name = {}
    for part in labels.WHOLE_OBJECTS:
        is_axis = part in study.space.names
        if part == EVALUATION_ENV and not is_axis:
            continue
        rows, _ = _rows_for_values(study, part)
        for row in rows:
            name = names.value(part, row) if is_axis else values_of(study, part)
            by_name[f"{part} {name}"] = ", ".join(_fixed_fields(study, part, row)) or "none"
    return by_name


def _fixed_fields(study: Results, part: str, row: int) -> Iterator[str]:
    try:
        thing = getattr(study.plan.configuration(row), part)
        set_by_axes = study.varied
    except InputError:
        # The fields of a stored class that is not at hand cannot be set, so every axis's is left out.
        (thing,) = study.plan.space.only(row).columns().get(part, [getattr(study.plan.base, part)])
        set_by_axes = study.space.names
    values = {(part, *path.split(".")): value for path, value in labels.settings(thing)}
    fields = [name for name in set_by_axes if name not in labels.WHOLE_OBJECTS]
    swept = [path for name in fields for path in paths.matches(list(values), name)]
    for path, value in values.items():
        if not any(path[: len(each)] == each for each in swept):
            yield f"{'.'.join(path[1:])}={value if isinstance(value, float) else labels.text(value, _MAX_CHARACTERS)}"


def options(study: Results) -> dict[str, str]:
    run_options = study.run_options
    seeds = run_options.seeds
    budget = run_options.budget
    backends = dict.fromkeys(name for name, _ in study.backends if name)
    return {
        "seeds": _listed(list(map(str, seeds[:_MAX_VALUES_LISTED])), len(seeds)),
        "budget": f"{budget.total:,} {budget.unit}s, in {budget.reports:,} reports",
        "objective": study.objective or "return",
        "evaluation episodes": f"{run_options.evaluation_episodes:,}, where the return is not exact",
        "back end": ", ".join(backends) or "none has started",
        "floats": "float64" if study.plan.float64 else "float32",
    }


def versions(study: Results) -> dict[str, str]:
    """Those that the study ran with, which for a loaded one need not be those installed."""
    origin = storage.notes() if study.plan.stored is None else study.plan.stored.manifest
    return (origin.get("versions") or {}) | {"device": f"{origin.get('devices')} × {origin.get('device')}"}
