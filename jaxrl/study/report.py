"""A study as one self-contained HTML page."""

import base64
import functools
import html
import io
from collections.abc import Callable
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxrl.core import display, files
from jaxrl.core.errors import InputError
from jaxrl.core.metrics import EXACT_SCORES, ONLINE_RETURN
from jaxrl.study import plots
from jaxrl.study.folder import Folder
from jaxrl.study.overview import overview
from jaxrl.study.results import Results
from jaxrl.study.space import describe

_MAX_FIELDS_PLOTTED = 6
_HEAD = (
    '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    "<title>jaxrl study</title>"
)
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 70em; margin: 2em auto; padding: 0 1em; color: #222 }
table { border-collapse: collapse; font-size: 13px } div { overflow: auto; max-height: 30em }
img { width: 34em; max-width: 100% }
td, th { padding: .2em .7em; text-align: right; border-bottom: 1px solid #ddd }
"""


def _image_tag(description: str, draw: Callable[[Axes], object]) -> str:
    """An <img> that holds what `draw` puts on new axes."""
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    draw(figure.subplots())
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=130)
    encoded = base64.b64encode(png.getvalue()).decode()
    return f'<img alt="{html.escape(description)}" src="data:image/png;base64,{encoded}">'


def _image_tags(study: Results) -> list[str]:
    tags = []
    for metric in ONLINE_RETURN, *EXACT_SCORES, *study.metrics:
        if study.has_curve(metric.name):
            draw = functools.partial(plots.curves, study, metric.name)
            tags.append(_image_tag(f"{metric.name} while learning", draw))
    fields = study.varied[:_MAX_FIELDS_PLOTTED]
    for field in fields:
        tags.append(_image_tag(f"return by {field}", functools.partial(plots.sensitivity, study, field, "return")))
    if len(fields) > 1:
        tags.append(_image_tag("return by two fields", lambda ax: plots.heatmap(study, fields[0], fields[1], ax=ax)))
    return tags


def _name_or_names(study: Results, part: str, base: object) -> str:
    """All the values of "agent" or "env" if the study varies it, and otherwise a description of its one, `base`."""
    if part in study.space.names:
        return " / ".join(dict.fromkeys(map(str, study.summary[part])))
    return describe(base)


def page(study: Results) -> str:
    """The study's table, notes and pictures as HTML."""
    agent = _name_or_names(study, "agent", study.plan.base.agent)
    env = _name_or_names(study, "env", study.plan.base.env)
    columns, notes = overview(study)
    return (
        f"{_HEAD}<style>{_STYLE}</style><h1>jaxrl study</h1>"
        f"<p>Agent: {html.escape(agent)}<br>Environment: {html.escape(env)}</p>"
        f"<div>{display.table(columns)}</div>"
        f"<p>{'<br>'.join(map(html.escape, notes))}</p><p>{''.join(_image_tags(study))}</p></html>"
    )


def write(study: Results, folder: Path, target: Path) -> None:
    """Write the page to `target`. The only file that it may replace is a page of the study saved in `folder`."""
    identity_comment = f"<!-- study {Folder(folder).manifest()['identity']} -->".encode()
    existing = target.read_bytes() if target.is_file() else b""
    if existing:
        # A page with no identity comment counts as this study's if it has the default name in the study's folder.
        is_default_page = existing.endswith(b"</html>") and target.resolve() == (folder / "report.html").resolve()
        is_of_this_study = existing.endswith(identity_comment) or is_default_page
        if not (existing.startswith(_HEAD.encode()) and is_of_this_study):
            raise InputError(
                f"{target} exists and is not this study's page, so it is left as it is. Give another --page."
            )
    elif target.parent.resolve() == folder.resolve() and target.suffix in (".json", ".csv", ".nc", ".npz"):
        raise InputError(f"{target} could be taken for one of the study's own files. Give another --page.")
    files.write(target, page(study).encode() + identity_comment)
