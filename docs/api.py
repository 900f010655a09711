"""Writes api.md from the docstrings."""

import dataclasses
import inspect
import operator
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jaxrl as rl
from jaxrl.engine.train import Trained
from jaxrl.study.run import Run
from jaxrl.study.tuned import Tuned

FUNCTIONS = {
    "Agents and environments": "agent env at_step draw from_gymnasium to_gymnasium",
    "Training": "sweep train load grid paired sample",
    "Tuning and comparing": "search successive_halving population_based_training benchmark",
    "Planning": "solve evaluate candidates",
    "Recorded experience": "rollout trials save_trials learn imitate irl",
    "Games": "match player",
    "Pictures": " ".join(f"plots.{name}" for name in rl.plots.__all__),
    "Your own classes": "struct static check_agent check_env",
}
RESULTS = {
    rl.Study: "table data scores diverged complete best best_return best_objective run with_objective "
    "chance_of_beating plot save",
    Run: "state evaluate policy_by_label",
    Trained: "state steps",
    rl.Policy: "__call__ distribution step utility table values_by_label export",
    Tuned: "table complete best best_return best_objective",
    rl.Benchmark: "table profiles improvement task_table scores notes plot plot_profiles plot_improvement",
    rl.Solution: "values_by_label policy_by_label gain_by_label bias_by_label",
    rl.Match: "table",
}
INTRODUCTION = """# Python API

After `import jaxrl as rl`. Bad input raises `rl.InputError`. [Fields](fields.md) has the settings of agents and
environments. [Extending](extending.md) and [Agents](agents.md) have the classes from which to make your own."""
_LIST = re.compile(r"\n+(Args|Attributes):\n((?: {4}.*\n?)+)")


def entries(thing: Any) -> dict[str, str]:
    """Those of a docstring's arguments or attributes. Several names may share one."""
    listed = _LIST.search(inspect.getdoc(thing) or "")
    found = re.findall(r"^ {4}(\S.*?): (.*(?:\n {8}.*)*)", listed[2], re.MULTILINE) if listed else []
    return {names: " ".join(meaning.split()) for names, meaning in found}


def _prose(thing: Any) -> str:
    return _LIST.sub("", inspect.getdoc(thing) or "").strip()


def _call(name: str, function: Any) -> str:
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return f"{name}{inspect.Signature(bare)}".replace(repr(dataclasses.MISSING), "…")


def _table(title: str, rows: dict[str, str]) -> Iterator[str]:
    if rows:
        lines = (f"| `{names}` | {meaning[0].upper()}{meaning[1:]} |" for names, meaning in rows.items())
        yield "\n".join([f"| {title} | Meaning |", "|---|---|", *lines])


def _function(name: str) -> Iterator[str]:
    function = operator.attrgetter(name)(rl)
    yield f"### `rl.{name}`"
    yield f"`{_call(name, function)}`"
    yield _prose(function)
    yield from _table("Argument", entries(function))


def _result(kind: type, names: str) -> Iterator[str]:
    yield f"### `{kind.__name__}`"
    yield _prose(kind)
    rows = entries(kind)
    for name in names.split():
        member = getattr(kind, name)
        rows[_call(name, member) if inspect.isfunction(member) else name] = " ".join(_prose(member).split())
    yield from _table("Member", rows)


def page() -> str:
    blocks = [INTRODUCTION]
    for title, names in FUNCTIONS.items():
        blocks.append(f"## {title}")
        for name in names.split():
            blocks += _function(name)
    blocks.append("## Results")
    for kind, names in RESULTS.items():
        blocks += _result(kind, names)
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page(), encoding="utf-8")
