"""What `jaxrl list` says, read from the classes themselves."""

import dataclasses
import inspect
import textwrap
from collections.abc import Callable
from typing import Any

from jaxrl import agents, envs, games
from jaxrl.apprenticeship import Cloning, FeatureMatching, MaxEntropy
from jaxrl.approximators.choice import NAMES as APPROXIMATOR_NAMES
from jaxrl.core import fields, paths
from jaxrl.core.errors import unknown
from jaxrl.registry.names import ENVIRONMENT_PATTERNS, agent_or_environment
from jaxrl.rules import exploration, schedules
from jaxrl.study.space import describe


def _without_data(learner_class: Any) -> Any:
    """An imitation or inverse RL learner with its defaults. Its constructor would ask for demonstrations."""
    learner = object.__new__(learner_class)
    vars(learner).update({field.name: field.default for field in dataclasses.fields(learner_class)})
    return learner


# For each kind of thing, the function that makes the one with each name.
KINDS: dict[str, dict[str, Any]] = {
    "agent": agents.NAMES,
    "environment": envs.NAMES,
    "game": games.NAMES,
    "exploration": exploration.NAMES,
    "schedule": schedules.NAMES,
    "approximator": APPROXIMATOR_NAMES,
    "apprentice": {
        "imitate": lambda: _without_data(Cloning),
        "irl": lambda: _without_data(FeatureMatching),
        "max-entropy": lambda: _without_data(MaxEntropy),
    },
}
_LONGEST_DEFAULT = 60


def _columns(names: tuple[str, ...], rows: list[tuple[str, ...]]) -> dict[str, list[str]]:
    return {name: [row[position] for row in rows] for position, name in enumerate(names)}


def _first_paragraph(make: Callable[[], Any]) -> str:
    """Of the docstring of `make`, or else of what it makes."""
    docstring = inspect.getdoc(make) or inspect.getdoc(make()) or ""
    paragraph, _, _ = docstring.partition("\n\n")
    return paragraph.replace("\n", " ")


def everything() -> dict[str, list[str]]:
    rows: list[tuple[str, ...]] = [
        (kind, name, _first_paragraph(make)) for kind, names in KINDS.items() for name, make in names.items()
    ]
    # These are patterns such as gymnax:ID.
    rows += [("environment", pattern, meaning) for pattern, meaning in ENVIRONMENT_PATTERNS.items()]
    return _columns(("kind", "name", "description"), rows)


def _thing_called(name: str) -> Any:
    built_in = {name: make for names in KINDS.values() for name, make in names.items()}
    if name.lower() in games.NAMES:
        return agent_or_environment(name)
    if name.lower() in built_in:
        return built_in[name.lower()]()
    is_file_or_import = "." in name or ":" in name
    if not is_file_or_import:
        raise unknown("name", name, built_in)
    return agent_or_environment(name)


def fields_of(name: str) -> dict[str, list[str]]:
    """A row for each documented field, those of its components included."""
    rows: list[tuple[str, ...]] = []
    for field_path, dataclass_field, value in paths.walk(_thing_called(name)):
        documented = fields.declaration(dataclass_field)
        if not (documented.meaning or documented.domain):
            continue
        default = textwrap.shorten(describe(value), _LONGEST_DEFAULT)
        allowed = str(documented.domain or "")
        meaning = documented.meaning + (" Static." if fields.is_static(dataclass_field) else "")
        rows.append((".".join(field_path), default, allowed, meaning))
    return _columns(("field", "default", "allowed", "meaning"), rows)
