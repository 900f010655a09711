"""Reading the command line's arguments, such as `field=value,value`."""

import ast
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl import api
from jaxrl.agents import fixed_policy
from jaxrl.cli import study_files
from jaxrl.core.errors import InputError
from jaxrl.interface.policy import Policy
from jaxrl.study.space import MAX_CONFIGURATIONS, SearchSpace

_DEFAULT_SEEDS = 16
_KEYWORDS = {"true": True, "false": False, "none": None}
_RANGE = re.compile(r"(?P<first>[-+.\de]+):(?P<last>[-+.\de]+):(?P<count>\d+)(?P<log>:log)?")


def space(settings: list[str] | None) -> SearchSpace:
    """Every combination of the values in settings such as "slip=0,0.1"."""
    axes: dict[str, list[Any]] = {}
    for setting in settings or []:
        name, _, text = (part.strip() for part in setting.partition("="))
        pieces = _split_at_commas(text)
        if not (name and all(pieces)):
            raise InputError(f"Expected field=value or field=value,value, not {setting!r}.")
        if name in axes:
            raise InputError(f"{name} is given twice. To sweep it, write {name}=first,second.")
        axes[name] = [value for piece in pieces for value in _parse_values(name, piece)]
    return SearchSpace.of(axes)


def _split_at_commas(text: str) -> list[str]:
    """Split at the commas outside brackets."""
    pieces = [""]
    depth = 0
    for character in text:
        if character in "([{":
            depth += 1
        elif character in ")]}":
            depth -= 1
        if character == "," and depth == 0:
            pieces.append("")
        else:
            pieces[-1] += character
    return [piece.strip() for piece in pieces]


def _parse_values(name: str, text: str) -> list[Any]:
    """The values of a range, written first:last:count or first:last:count:log, or else one value."""
    if name.split(".")[-1] == "start":
        return [text]  # A label, even if it looks like a number.
    if not (match := _RANGE.fullmatch(text)):
        return [_parse_value(text)]
    try:
        first, last = float(match["first"]), float(match["last"])
        count = int(match["count"])
        if count > MAX_CONFIGURATIONS or (match["log"] and first * last <= 0):
            raise ValueError
    except ValueError:
        raise InputError(
            f"{name}={text} is not a range. Write first:last:count, with a count up to {MAX_CONFIGURATIONS:,}, "
            "and add :log only to ends of one sign."
        ) from None
    values = np.geomspace(first, last, count) if match["log"] else np.linspace(first, last, count)
    # Rounding gives 0.3 in place of 0.30000000000000004.
    return [float(f"{value:.12g}") for value in values]


def _parse_value(text: str) -> Any:
    """A keyword, a number or a Python literal, or else the text itself."""
    if text.lower() in _KEYWORDS:
        return _KEYWORDS[text.lower()]
    for convert in int, float, ast.literal_eval:
        try:
            return convert(text)
        except (ValueError, SyntaxError, TypeError):
            continue
    return text


def policy(text: str) -> Policy | str:
    """A policy's name, or the best policy of a saved study."""
    if text.lower() not in fixed_policy.NAMES and Path(text).exists():
        return api.load(text).best().policy
    return text


def experience(arguments: list[str]) -> tuple[Any, Any, SearchSpace]:
    """The environment, what to learn from, and the settings, from [ENV] FILE [FIELD=VALUES]..."""
    first, *rest = arguments
    if rest and ("=" not in rest[0] or os.path.isfile(rest[0])):
        return api.env(first), rest[0], space(rest[1:])
    settings = space(rest)
    log = api.own_log(first)
    return log.model, log, settings


def study(first: str, arguments: list[str], options: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `sweep`. Options on the command line replace a study file's.

    Args:
        first: the first argument, which is a study file, or one or more agents.
        arguments: the rest: the environment, unless there is a study file, and then settings.
        options: such as `steps`, with None for those that were not given.
    """
    defaults = {"seeds": _DEFAULT_SEEDS}
    overrides = {name: value for name, value in options.items() if value is not None}
    if first.lower().endswith(".toml"):
        from_file = study_files.read(first)
        if "steps" in overrides or "episodes" in overrides:
            # A budget in either unit replaces the file's, whichever unit that is in.
            from_file |= {"steps": None, "episodes": None}
        from_file["axes"] = from_file["axes"] * space(arguments)
        return defaults | from_file | overrides
    if not arguments:
        raise InputError(f"Give an environment after the agent, as in: jaxrl sweep {first} 4x3 --steps 10000")
    agents = first.split(",") if "," in first else first
    env, *settings = arguments
    envs = [env] if os.path.exists(env) else _split_at_commas(env)
    return {"agent": agents, "env": envs if len(envs) > 1 else env, "axes": space(settings)} | defaults | overrides
