"""A progress bar for work that takes long enough to need one."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

# Work that ends sooner than this shows no bar.
_DELAY_SECONDS = 0.7
_REFRESH_SECONDS = 0.25
# Summing up a million runs takes milliseconds, so the score is not renewed at every drawing.
_DRAWINGS_FOR_A_SCORE = 4


@contextlib.contextmanager
def _terminal_display(progress: Progress) -> Iterator[Callable[[], None]]:
    """Gives a function that draws the bar, and removes the bar at the end."""

    def draw() -> None:
        progress.start()
        progress.refresh()

    try:
        yield draw
    finally:
        if progress.live.is_started:
            progress.stop()


@contextlib.contextmanager
def _notebook_display(progress: Progress, runs: int) -> Iterator[Callable[[], None]]:
    """The same with an HTML element, because Rich's own bar needs ipywidgets in a notebook."""
    from IPython.display import HTML, display

    handle = display(HTML(""), display_id=True)

    def draw() -> None:
        (task,) = progress.tasks
        handle.update(HTML(f'{runs:,} runs <progress value="{task.completed / runs}"></progress> {task.description}'))

    try:
        yield draw
    finally:
        handle.update(HTML(""))


def can_draw() -> bool:
    """A bar is drawn only in a terminal or a notebook."""
    console = Console(stderr=True)
    return console.is_terminal or console.is_jupyter


@contextlib.contextmanager
def bar(runs: int, wanted: bool, score: Callable[[], str] = str) -> Iterator[Callable[[float], None]]:
    """Gives a function that advances the bar by a number of runs. `score` gives the text that follows the bar."""
    if not (wanted and can_draw()):
        yield lambda done: None
        return
    console = Console(stderr=True)
    columns = f"{runs:,} runs", BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), "{task.description}"
    progress = Progress(*columns, console=console, transient=True, redirect_stdout=False, auto_refresh=False)
    task_id = progress.add_task("", total=runs)
    work_ended = threading.Event()

    def keep_drawing(draw: Callable[[], None]) -> None:
        work_ended.wait(_DELAY_SECONDS)
        drawings = itertools.count()
        while not work_ended.wait(_REFRESH_SECONDS):
            if next(drawings) % _DRAWINGS_FOR_A_SCORE == 0:
                progress.update(task_id, description=score())
            draw()

    display = _notebook_display(progress, runs) if console.is_jupyter else _terminal_display(progress)
    with display as draw:
        drawing_thread = threading.Thread(target=keep_drawing, args=(draw,))
        drawing_thread.start()
        try:
            yield lambda done: progress.advance(task_id, done)
        finally:
            work_ended.set()
            drawing_thread.join()
