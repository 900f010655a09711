"""Short names for agents, environments and configurations, which say only what tells them apart."""

import collections
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

from jaxrl import agents, envs, games
from jaxrl.core.errors import unknown
from jaxrl.core.hashing import hash_of
from jaxrl.study import tasks
from jaxrl.study.configuration import EVALUATION_ENV
from jaxrl.study.encoding import Absent
from jaxrl.study.results import Results
from jaxrl.study.space import describe

# The axes whose values are whole agents or environments.
WHOLE_OBJECTS = "agent", "env", EVALUATION_ENV
_MAX_DIFFERENCES = 3
_HASH_LENGTH = 6
_MAX_VALUE_LENGTH = 40
# Values that round to the same text are written in full, unless they are as many as a sample's.
_MAX_EXACT_VALUES = 20


def class_name(thing: object) -> str:
    return thing.name.rpartition(".")[2] if isinstance(thing, Absent) else type(thing).__name__


def text(value: object, most_characters: int = _MAX_VALUE_LENGTH) -> str:
    """A value on one short line."""
    if isinstance(value, float):
        return f"{value:.4g}"
    line = " ".join((value if isinstance(value, str) else describe(value)).split())
    half = most_characters // 2
    # The end of a path, or a label's number, may be all that differs.
    return line if len(line) <= most_characters else f"{line[:half]}…{line[-half:]}"


def settings(thing: object, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The dotted path and the value of each field, at any depth. A component's value is its class's name."""
    for name, value in tasks.shown_fields(thing).items():
        is_component = bool(tasks.fields_of(value))
        yield prefix + name, class_name(value) if is_component else value
        yield from settings(value, f"{prefix}{name}.")


@functools.cache
def _built_in(make: Callable[[], object]) -> object:
    return make()


def _structure(env: object) -> dict[str, Hashable]:
    """What tells one grid or table from another: everything but the plain numbers."""
    return {
        name: tasks.content(value) for name, value in tasks.fields_of(env).items() if not isinstance(value, int | float)
    }


def name_of(thing: object) -> str:
    """What the command line calls an agent or an environment, whatever its numbers, or else its class's name."""
    if isinstance(thing, envs.Shaped):
        return f"shaped:{name_of(thing.env)}"
    if isinstance(thing, games.Contest):
        return name_of(thing.rules)
    for name, make in (agents.NAMES | envs.NAMES | games.NAMES).items():
        if make is type(thing):
            return name
    if isinstance(thing, envs.GridWorld | envs.Tabular | envs.Programmed):
        for name, make in envs.NAMES.items():
            if type(_built_in(make)) is type(thing) and _structure(_built_in(make)) == _structure(thing):
                return name
    return class_name(thing)


def typed_name(thing: object, label: object) -> str | None:
    """An axis's label, if it is the name that the user gave and not a description of an object."""
    is_typed = isinstance(label, str) and "\n" not in label and not label.startswith(f"{class_name(thing)}(")
    return text(label) if is_typed else None


def distinct_names(things: Sequence[object], typed: Sequence[str | None], by_content: bool = False) -> list[str]:
    """A different name for each. Those that would share one get the fields in which they differ.

    If those are too many, they get numbers, or `by_content` hashes, which do not depend on their order.
    """
    names = [name or name_of(thing) for thing, name in zip(things, typed, strict=True)]
    places_by_name = collections.defaultdict(list)
    for place, name in enumerate(names):
        places_by_name[name].append(place)
    for name, places in places_by_name.items():
        if len(places) > 1:
            for place, suffix in zip(
                places, _differences([things[place] for place in places], by_content), strict=True
            ):
                names[place] = name + suffix
    return names


def _differences(things: Sequence[object], by_content: bool) -> list[str]:
    texts = [{path: text(value) for path, value in settings(thing)} for thing in things]
    shared = [path for path in texts[0] if all(path in each for each in texts)]
    differing = [path for path in shared if len({each[path] for each in texts}) > 1]
    suffixes = ["".join(f", {path.rpartition('.')[2]}={each[path]}" for path in differing) for each in texts]
    if len(differing) <= _MAX_DIFFERENCES and len(set(suffixes)) == len(things):
        return suffixes
    if by_content and len(set(hashes := [f" #{hash_of(thing)[:_HASH_LENGTH]}" for thing in things])) == len(things):
        return hashes
    return [f" #{number + 1}" for number in range(len(things))]


class Labels:
    """The texts for a study's values in a figure."""

    def __init__(self, study: Results) -> None:
        self._study = study
        self._texts: dict[str, Mapping[Any, str]] = {}

    def value(self, field: str, row: int) -> str:
        if field not in self._texts:
            self._texts[field] = self._texts_of(field)
        return self._texts[field][self._study.summary[field][row]]

    def of(self, row: int, fields: Sequence[str]) -> str:
        """As in "sarsa, epsilon=0.1"."""
        return ", ".join(
            self.value(field, row) if field in ("agent", "env") else f"{field}={self.value(field, row)}"
            for field in fields
        )

    def _texts_of(self, field: str) -> Mapping[Any, str]:
        index = axis_index(self._study, field)
        labels = self._study.space.axes[index].columns[field]
        if field in WHOLE_OBJECTS:
            by_label = dict(zip(labels, self._study.plan.space.axes[index].columns[field], strict=True))
            typed = [typed_name(thing, label) for label, thing in by_label.items()]
            return dict(zip(by_label, distinct_names(list(by_label.values()), typed), strict=True))
        texts = {label: text(label) for label in labels}
        are_different = len(set(texts.values())) == len(texts)
        return texts if are_different or len(texts) > _MAX_EXACT_VALUES else {label: str(label) for label in labels}


def axis_index(study: Results, field: str) -> int:
    """The axis of the search space that sets a field."""
    for index, axis in enumerate(study.space.axes):
        if field in axis.columns:
            return index
    raise unknown("column", field, study.space.names)
