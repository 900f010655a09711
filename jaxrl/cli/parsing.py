"""Reading `field=values`."""

import ast
import re
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl import api
from jaxrl.agents import fixed_policy
from jaxrl.cli import study_files
from jaxrl.core.errors import InputError
from jaxrl.study.space import MOST_CONFIGURATIONS, SearchSpace

_USUAL_SEEDS = 16
_WORDS = {"true": True, "false": False, "none": None}
_RANGE = re.compile(r"([-+.\de]+):([-+.\de]+):(\d+)(:log)?")


def space(settings: list[str] | None) -> SearchSpace:
    axes: dict[str, list[Any]] = {}
    for setting in settings or []:
        name, _, text = (part.strip() for part in setting.partition("="))
        pieces = _pieces(text)
        if not (name and all(pieces)):
            raise InputError(f"Expected field=value or field=value,value, not {setting!r}.")
        if name in axes:
            raise InputError(f"{name} is given twice. To sweep it, write {name}=first,second.")
        axes[name] = [value for piece in pieces for value in _values(name, piece)]
    return SearchSpace.of(axes)


def _pieces(text: str) -> list[str]:
    """Split at the commas outside brackets."""
    pieces, depth = [""], 0
    for character in text:
        depth += (character in "([{") - (character in ")]}")
        if character == "," and depth == 0:
            pieces.append("")
        else:
            pieces[-1] += character
    return [piece.strip() for piece in pieces]


def _values(name: str, text: str) -> list[Any]:
    if name.rpartition(".")[2] == "start":
        return [text]  # A label, even if it looks like a number.
    if not (match := _RANGE.fullmatch(text)):
        return [_value(text)]
    try:
        first, last, count = float(match[1]), float(match[2]), int(match[3])
        if count > MOST_CONFIGURATIONS or (match[4] and first * last <= 0):
            raise ValueError
    except ValueError:
        raise InputError(
            f"{name}={text} is not a range. Write first:last:count, with a count up to {MOST_CONFIGURATIONS:,}, "
            "and add :log only to ends of one sign."
        ) from None
    return [float(f"{value:.12g}") for value in (np.geomspace if match[4] else np.linspace)(first, last, count)]


def _value(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    for convert in int, float, ast.literal_eval:
        try:
            return convert(text)
        except (ValueError, SyntaxError, TypeError):
            continue
    return text


def policy(text: str) -> Any:
    """A policy's name, or the best policy of a saved study."""
    return api.load(text).best().policy if text.lower() not in fixed_policy.NAMES and Path(text).exists() else text


def study(first: str, arguments: list[str], options: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `sweep`. Options that were typed replace a study file's."""
    typed = {name: value for name, value in options.items() if value is not None}
    if first.lower().endswith(".toml"):
        written = study_files.read(first)
        if typed.keys() & {"steps", "episodes"}:
            written |= {"steps": None, "episodes": None}
        return {"seeds": _USUAL_SEEDS} | written | {"axes": written["axes"] * space(arguments)} | typed
    if not arguments:
        raise InputError(f"Give an environment after the agent, as in: jaxrl sweep {first} 4x3 --steps 10000")
    agents = first.split(",") if "," in first else first
    return {"agent": agents, "env": arguments[0], "axes": space(arguments[1:]), "seeds": _USUAL_SEEDS} | typed
