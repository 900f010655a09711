"""A progress bar for work that takes long enough to need one."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

_QUIET_SECONDS, _REFRESH_SECONDS = 0.7, 0.25


@contextlib.contextmanager
def _in_terminal(progress: Progress, runs: int) -> Iterator[Callable[[], None]]:
    def draw() -> None:
        progress.start()
        progress.refresh()

    try:
        yield draw
    finally:
        if progress.live.is_started:
            progress.stop()


@contextlib.contextmanager
def _in_notebook(progress: Progress, runs: int) -> Iterator[Callable[[], None]]:
    """Rich would need ipywidgets here."""
    from IPython.display import HTML, display

    handle = display(HTML(""), display_id=True)
    try:
        yield lambda: handle.update(
            HTML(f'{runs:,} runs <progress value="{progress.tasks[0].completed / runs}"></progress>')
        )
    finally:
        handle.update(HTML(""))


@contextlib.contextmanager
def bar(runs: int, wanted: bool) -> Iterator[Callable[[float], None]]:
    """Gives a function to tell of each piece of work done, in runs. It draws only in a terminal or a notebook."""
    console = Console(stderr=True)
    if not (wanted and (console.is_terminal or console.is_jupyter)):
        yield lambda done: None
        return
    columns = f"{runs:,} runs", BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    progress = Progress(*columns, console=console, transient=True, redirect_stdout=False, auto_refresh=False)
    task, ended = progress.add_task("", total=runs), threading.Event()

    def keep_drawing(draw: Callable[[], None]) -> None:
        ended.wait(_QUIET_SECONDS)
        while not ended.wait(_REFRESH_SECONDS):
            draw()

    with (_in_notebook if console.is_jupyter else _in_terminal)(progress, runs) as draw:
        painter = threading.Thread(target=keep_drawing, args=(draw,))
        painter.start()
        try:
            yield lambda done: progress.advance(task, done)
        finally:
            ended.set()
            painter.join()
