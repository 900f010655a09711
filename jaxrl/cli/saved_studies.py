"""What the commands `report` and `export` make of saved studies."""

from collections.abc import Sequence
from pathlib import Path

from jaxrl import api
from jaxrl.cli import output
from jaxrl.study.benchmark import benchmark


def report(folders: Sequence[str], page: str | None, objective: str | None, as_json: bool) -> None:
    # It imports Matplotlib, which `export` does not need.
    from jaxrl.study import report as pages

    studies = {folder: api.load(folder) for folder in folders}
    if objective is not None:
        studies = {folder: study.with_objective(objective) for folder, study in studies.items()}
    if len(studies) == 1:
        ((folder, study),) = studies.items()
        target = Path(page or Path(folder) / "report.html")
        pages.write(study, Path(folder), target)
        output.show_study(study, as_json)
    else:
        compared = benchmark(list(studies.values()))
        target = Path(page or "benchmark.html")
        pages.write_benchmark(compared, studies, target)
        output.show_overview(compared, as_json)
    if not as_json:
        print(f"The page is {target}.")


def export(folder: str, out: str, batched: bool, as_json: bool) -> None:
    """Prints which run was taken."""
    run = api.load(folder).best()
    run.policy.export(out, batched=batched)
    row = run.settings | {"seed": run.seed, "file": out}
    output.show({name: [value] for name, value in row.items()}, as_json, wrap=False)
