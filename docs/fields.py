"""Writes fields.md from the declarations."""

from pathlib import Path

import jaxrl as rl
from jaxrl.cli import catalogue


def page() -> str:
    lines = ["# Fields", "", "Each value of a static field compiles separately. `jaxrl list NAME` prints the same."]
    for name in *rl.agents.NAMES, *rl.envs.NAMES:
        if rows := list(zip(*catalogue.fields_of(name).values(), strict=True)):
            lines += ["", f"## `{name}`", "", "| Field | Default | Allowed | Meaning |", "|---|---|---|---|"]
            lines += [f"| `{field}` | {' | '.join(rest)} |" for field, *rest in rows]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page(), encoding="utf-8")
