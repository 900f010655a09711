"""A progress bar for work that takes long enough to need one."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

_QUIET_SECONDS = 0.7


@contextlib.contextmanager
def bar(runs: int, wanted: bool) -> Iterator[Callable[[float], None]]:
    """Gives a function to tell of each piece of work done, in runs. It draws only in a terminal or a notebook."""
    console = Console(stderr=True)
    shown = Progress(
        f"{runs:,} runs",
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    )
    task, delay = shown.add_task("", total=runs), threading.Timer(_QUIET_SECONDS, shown.start)
    if wanted and (console.is_terminal or console.is_jupyter):
        delay.start()
    try:
        yield lambda done: shown.advance(task, done)
    finally:
        delay.cancel()
        if delay.ident is not None:
            delay.join()
            shown.stop()
