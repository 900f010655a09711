"""A study, or a benchmark of several, as one self-contained HTML page."""

import base64
import functools
import html
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from jaxrl.core import display, files
from jaxrl.core.errors import InputError
from jaxrl.core.metrics import EVALUATION_RETURN, EXACT_SCORES, EXPLOITABILITY, ONLINE_RETURN, POLICY_LOSS, RMS_ERROR
from jaxrl.study import heatmaps, labels, objectives, plots, provenance
from jaxrl.study.benchmark import Benchmark, benchmark
from jaxrl.study.folder import Folder
from jaxrl.study.overview import overview
from jaxrl.study.results import Results

_MAX_FIELDS_PLOTTED = 6
_MAX_TASKS_AGGREGATED = 100
_DOTS_PER_INCH = 130
_SHOWN_PIXELS_PER_INCH = 105
_HEAD = (
    '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    "<title>jaxrl study</title>"
)
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 70em; margin: 2em auto; padding: 0 1em; color: #222 }
h2 { margin-top: 1.8em; border-bottom: 1px solid #ddd }
table { border-collapse: collapse; font-size: 13px } div { overflow: auto; max-height: 40em }
td, th { padding: .2em .7em; text-align: right; border-bottom: 1px solid #ddd }
th { position: sticky; top: 0; background: white }
figure { margin: 2em 0 } img { max-width: 100% } figcaption { max-width: 50em; margin-bottom: .4em }
dl { display: grid; grid-template-columns: minmax(8em, 14em) 1fr; gap: .3em 1em; font-size: 13px }
dt { font-weight: 600 } dd { margin: 0 } dt, dd { overflow-wrap: anywhere }
@media print { div { max-height: none } figure { break-inside: avoid } }
.warning { background: #fff3cd; border-left: 4px solid #c90; padding: .5em 1em }
"""
_CURVE_CAPTIONS = {
    EVALUATION_RETURN.name: "The return of the policy learned so far, without exploration.",
    ONLINE_RETURN.name: "The return of the episodes played while learning, exploration included.",
    POLICY_LOSS.name: "Policy loss: how far the policy learned so far falls short of the optimal one.",
    EXPLOITABILITY.name: "Exploitability: what a best response wins from the policy learned so far.",
    RMS_ERROR.name: "The root mean square error of the learned utilities.",
}


def _tag(name: str, text: str, attributes: str = "") -> str:
    return f"<{name}{attributes}>{html.escape(text)}</{name}>"


def _table(columns: Mapping[str, Sequence[object]], notes: Sequence[str] = ()) -> str:
    return f"<div>{display.table(columns)}</div><p>{'<br>'.join(map(html.escape, notes))}</p>"


def _definitions(values: Mapping[str, str]) -> str:
    return f"<dl>{''.join(_tag('dt', name) + _tag('dd', str(value)) for name, value in values.items())}</dl>"


def _figure(caption: str, draw: Callable[..., object]) -> str:
    """A <figure> that holds what `draw` makes of an empty figure, which it takes as `ax`."""
    figure = Figure()
    draw(ax=figure)
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=_DOTS_PER_INCH)
    encoded = base64.b64encode(png.getvalue()).decode()
    # The note in the picture is repeated for those who cannot see it.
    description = html.escape(" ".join([caption, *figure.get_supxlabel().split()]))
    width = round(figure.get_figwidth() * _SHOWN_PIXELS_PER_INCH)
    image = f'<img alt="{description}" width="{width}" src="data:image/png;base64,{encoded}">'
    return f"<figure>{_tag('figcaption', caption)}{image}</figure>"


def _learning_curves(study: Results) -> Iterator[str]:
    names = [metric.name for metric in (EVALUATION_RETURN, ONLINE_RETURN, *EXACT_SCORES, *study.metrics)]
    for name in filter(study.has_curve, dict.fromkeys([plots.usual_curve(study), *names])):
        caption = _CURVE_CAPTIONS.get(name, f"The metric {name} while learning.")
        yield _figure(caption, functools.partial(plots.curves, study, name))


def _effects_of_fields(study: Results) -> Iterator[str]:
    objective = study.objective_scores.objective
    meaning = objectives.meaning_of(objective)
    subject = meaning if objective == objectives.RETURN else f"{objective.name} ({meaning})"
    # Different environments have panels, since their scores share no scale.
    fields = [name for name in study.varied if name not in labels.WHOLE_OBJECTS or name not in study.tasks.axes]
    for field in fields[:_MAX_FIELDS_PLOTTED]:
        yield _figure(f"How {subject} depends on {field}.", functools.partial(plots.sensitivity, study, field))
    if len(fields) > 1:
        # An agent's own fields are of more interest than the task's, and numbers suit a heat map more than names.
        x, y, *_ = sorted(fields, key=lambda name: (name in study.tasks.axes, name == "agent"))
        yield _figure(f"How {subject} depends on {x} and {y}.", functools.partial(heatmaps.heatmap, study, x, y))
    if len(fields) > _MAX_FIELDS_PLOTTED:
        yield _tag("p", f"Not plotted: {', '.join(fields[_MAX_FIELDS_PLOTTED:])}.")


def _aggregates(compared: Benchmark) -> Iterator[str]:
    yield _table(compared.overview, compared.notes)
    yield _figure(
        "Aggregates of the normalised scores. The IQM is the mean of the middle half of all runs, the median and the "
        "mean are of the tasks' means, and the optimality gap is the mean shortfall from 1.",
        compared.plot,
    )
    yield _figure("Performance profiles. An agent whose curve is higher is better.", compared.plot_profiles)
    if len(compared.agents) > 1:
        yield _figure("Probability of improvement, averaged over the tasks.", compared.plot_improvement)
    yield _tag("p", "The runs that stand for each agent on each task, and the scores that count as 0 and as 1:")
    yield _table(compared.task_summary)


def _aggregates_of(study: Results) -> list[str]:
    """Nothing, unless it has several agents and several tasks."""
    if "agent" not in study.varied or study.tasks.count == 1:
        return []
    if study.tasks.count > _MAX_TASKS_AGGREGATED:
        return [_tag("p", f"For more than {_MAX_TASKS_AGGREGATED} tasks, jaxrl.benchmark gives the aggregates.")]
    try:
        compared = benchmark(study)
    except InputError as error:
        return [_tag("p", f"There are no aggregates, which jaxrl.benchmark would give. {error}")]
    return list(_aggregates(compared))


def _settings(study: Results) -> Iterator[str]:
    tables = {
        "Axes": provenance.axes(study),
        "Fixed settings": provenance.fixed_settings(study),
        "Runs": provenance.options(study),
        "Versions": provenance.versions(study),
    }
    for title, values in tables.items():
        if values:
            yield _tag("h3", title) + _definitions(values)


def _page(title: str, introduction: str, sections: Mapping[str, Sequence[str]]) -> str:
    """A section that has no parts is left out."""
    body = "".join(_tag("h2", heading) + "".join(parts) for heading, parts in sections.items() if parts)
    return f"{_HEAD}<style>{_STYLE}</style>{_tag('h1', title)}{introduction}{body}</html>"


def page(study: Results) -> str:
    """The study's table, figures and settings as HTML."""
    agents, envs = (html.escape(provenance.values_of(study, part)) for part in ("agent", "env"))
    introduction = f"<p>Agent: {agents}<br>Environment: {envs}</p>"
    if not study.complete:
        finished = study.finals["finished"]
        warning = f"This study is not complete: {finished.sum():,} of its {finished.size:,} runs have finished."
        introduction += _tag("p", f"{warning} Everything below may change.", ' class="warning"')
    sections = {
        "Results": [_table(*overview(study))],
        "Over all tasks": _aggregates_of(study),
        "Learning curves": list(_learning_curves(study)),
        "The effect of each field": list(_effects_of_fields(study)),
        "Settings": list(_settings(study)),
    }
    return _page("jaxrl study", introduction, sections)


def benchmark_page(compared: Benchmark, studies: Mapping[str, Results]) -> str:
    """The aggregates, and the table and settings of each of the studies, by name, that they come from."""
    introduction = (
        f"<p>Agents: {html.escape(', '.join(compared.agents))}<br>Tasks: {html.escape('; '.join(compared.tasks))}</p>"
    )
    sections = {"Over all tasks": list(_aggregates(compared))}
    for name, study in studies.items():
        sections[f"Study {name}"] = [_table(*overview(study)), *_settings(study)]
    return _page("jaxrl benchmark", introduction, sections)


def write(study: Results, folder: Path, target: Path) -> None:
    """Write the page to `target`. The only file that it may replace is a page of the study saved in `folder`."""
    _write(functools.partial(page, study), [folder], target)


def write_benchmark(compared: Benchmark, studies: Mapping[str, Results], target: Path) -> None:
    """`studies` are by their folders. The only file that it may replace is a page of the same studies."""
    _write(functools.partial(benchmark_page, compared, studies), list(map(Path, studies)), target)


def _write(make_page: Callable[[], str], folders: Sequence[Path], target: Path) -> None:
    identities = sorted(Folder(folder).manifest()["identity"] for folder in folders)
    identity_comment = f"<!-- study {' '.join(identities)} -->".encode()
    existing = target.read_bytes() if target.is_file() else b""
    is_in_a_folder = target.parent.resolve() in [folder.resolve() for folder in folders]
    if existing:
        # A page with no identity comment counts as this study's if it has the default name in the study's folder.
        has_default_name = len(folders) == 1 and is_in_a_folder and target.name == "report.html"
        is_of_this_study = existing.endswith(identity_comment) or (has_default_name and existing.endswith(b"</html>"))
        if not (existing.startswith(_HEAD.encode()) and is_of_this_study):
            raise InputError(
                f"{target} exists and is not this study's page, so it is left as it is. Give another --page."
            )
    elif is_in_a_folder and target.suffix in (".json", ".csv", ".nc", ".npz"):
        raise InputError(f"{target} could be taken for one of the study's own files. Give another --page.")
    files.write(target, make_page().encode() + identity_comment)
