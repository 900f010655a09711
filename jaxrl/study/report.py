"""A study as one self-contained HTML page."""

import base64
import html
import io
from collections.abc import Callable
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxrl.core import display, files
from jaxrl.core.errors import InputError
from jaxrl.study import plots
from jaxrl.study.folder import Folder
from jaxrl.study.overview import overview
from jaxrl.study.results import Results
from jaxrl.study.space import describe

_MOST_FIELDS = 6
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


def _picture(description: str, draw: Callable[..., object]) -> str:
    figure, image = Figure(figsize=(6.4, 4), layout="constrained"), io.BytesIO()
    ax: Axes = figure.subplots()
    draw(ax)
    figure.savefig(image, format="png", dpi=130)
    encoded = base64.b64encode(image.getvalue()).decode()
    return f'<img alt="{html.escape(description)}" src="data:image/png;base64,{encoded}">'


def page(study: Results) -> str:
    base, varied = study.plan.base, study.varied[:_MOST_FIELDS]
    names = [
        " / ".join(dict.fromkeys(map(str, study.summary[part])))
        if part in study.space.names
        else describe(getattr(base, part))
        for part in ("agent", "env")
    ]
    columns, notes = overview(study)
    metrics = [name for name in ("online_return", "policy_loss", "rms_error", "distance") if study.has_curve(name)]
    pictures = [
        _picture(f"{name} while learning", lambda ax, name=name: plots.curves(study, name, ax)) for name in metrics
    ]
    pictures += [
        _picture(f"return by {name}", lambda ax, name=name: plots.sensitivity(study, name, ax=ax)) for name in varied
    ]
    if len(varied) > 1:
        pictures.append(_picture("return by two fields", lambda ax: plots.heatmap(study, varied[0], varied[1], ax=ax)))
    return (
        f"{_HEAD}<style>{_STYLE}</style><h1>jaxrl study</h1>"
        f"<p>Agent: {html.escape(names[0])}<br>Environment: {html.escape(names[1])}</p>"
        f"<div>{display.table(columns)}</div>"
        f"<p>{'<br>'.join(map(html.escape, notes))}</p><p>{''.join(pictures)}</p></html>"
    )


def write(study: Results, folder: Path, target: Path) -> None:
    """It replaces only a page of the study that is saved in `folder`."""
    mark = f"<!-- study {Folder(folder).manifest()['identity']} -->".encode()
    if target.is_file() and (old := target.read_bytes()):
        is_own_page = old.endswith(b"</html>") and target.resolve() == (folder / "report.html").resolve()
        if not (old.startswith(_HEAD.encode()) and (old.endswith(mark) or is_own_page)):
            raise InputError(
                f"{target} exists and is not this study's page, so it is left as it is. Give another --page."
            )
    elif target.parent.resolve() == folder.resolve() and target.suffix in (".json", ".csv", ".nc", ".npz"):
        raise InputError(f"{target} could be taken for one of the study's own files. Give another --page.")
    files.write(target, page(study).encode() + mark)
