"""What `jaxrl list` says, read from the classes themselves."""

import dataclasses
import inspect
import textwrap
from typing import Any

from jaxrl import agents, envs
from jaxrl.apprenticeship import Cloning, FeatureMatching, MaxEntropy
from jaxrl.approximators import choice
from jaxrl.core import fields, paths
from jaxrl.core.errors import unknown
from jaxrl.registry import names as resolving
from jaxrl.rules import exploration, schedules
from jaxrl.study.space import describe


def _without_data(kind: Any) -> Any:
    """An apprentice with its defaults, which its constructor would refuse for lack of demonstrations."""
    made = object.__new__(kind)
    vars(made).update({spec.name: spec.default for spec in dataclasses.fields(kind)})
    return made


KINDS: dict[str, dict[str, Any]] = {
    "agent": agents.NAMES,
    "environment": envs.NAMES,
    "exploration": exploration.NAMES,
    "schedule": schedules.NAMES,
    "approximator": choice.NAMES,
    "apprentice": {
        "imitate": lambda: _without_data(Cloning),
        "irl": lambda: _without_data(FeatureMatching),
        "max-entropy": lambda: _without_data(MaxEntropy),
    },
}
_LONGEST_DEFAULT = 60


def _columns(names: tuple[str, ...], rows: list[tuple[str, ...]]) -> dict[str, list[str]]:
    return {name: [row[position] for row in rows] for position, name in enumerate(names)}


def everything() -> dict[str, list[str]]:
    rows: list[tuple[str, ...]] = [
        (kind, name, (inspect.getdoc(make) or inspect.getdoc(make()) or "").split("\n\n")[0].replace("\n", " "))
        for kind, names in KINDS.items()
        for name, make in names.items()
    ]
    rows += [("environment", form, meaning) for form, meaning in resolving.ENVIRONMENT_FORMS.items()]
    return _columns(("kind", "name", "description"), rows)


def fields_of(name: str) -> dict[str, list[str]]:
    known = {name: make for names in KINDS.values() for name, make in names.items()}
    if name.lower() not in known and not set(name) & set(":."):
        raise unknown("name", name, known)
    rows: list[tuple[str, ...]] = []
    for path, spec, value in paths.walk(
        known[name.lower()]() if name.lower() in known else resolving.agent_or_environment(name)
    ):
        if (declared := fields.declaration(spec)).meaning or declared.domain:
            meaning = declared.meaning + (" Static." if fields.is_static(spec) else "")
            rows.append(
                (
                    ".".join(path),
                    textwrap.shorten(describe(value), _LONGEST_DEFAULT),
                    str(declared.domain or ""),
                    meaning,
                )
            )
    return _columns(("field", "default", "allowed", "meaning"), rows)
