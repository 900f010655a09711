"""Writes fields.md from the declarations."""

from pathlib import Path

from jaxrl.cli import catalogue


def page() -> str:
    lines = ["# Fields", "", "Each value of a static field compiles separately. `jaxrl list NAME` prints the same."]
    lines += [
        "Classes: `rl.agents`, `envs`, `games`, `exploration`, `schedules`, `approximators` and `apprenticeship`."
    ]
    for kind, names in catalogue.KINDS.items():
        lines += ["", f"## {kind.capitalize()}"]
        for name, make in names.items():
            lines += ["", f"### `{name}` ({type(make()).__name__})"]
            if rows := list(zip(*catalogue.fields_of(name).values(), strict=True)):
                lines += ["", "| Field | Default | Allowed | Meaning |", "|---|---|---|---|"]
                lines += [f"| `{field}` | {' | '.join(rest)} |" for field, *rest in rows]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page(), encoding="utf-8")
