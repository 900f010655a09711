"""Arrays in .npz files, with nothing pickled."""

import threading
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from jaxrl.engine.results import Arrays

# What reading a missing or damaged file can raise.
NPZ_ERRORS = FileNotFoundError, zipfile.BadZipFile, ValueError, EOFError, KeyError
_SHAPE = ":shape"
_LARGE_ROW_BYTES = 2**14
# NumPy reads each array's header with `ast`, which in Python 3.11 can fail if two threads use it at once.
_reading = threading.Lock()


def _is_large_carry(name: str, array: np.ndarray) -> bool:
    return "carry" in name.split("/")[:2] and array[0].nbytes >= _LARGE_ROW_BYTES


def _without_trailing_zeros(array: np.ndarray) -> np.ndarray:
    """[run, entry]"""
    rows = np.ascontiguousarray(array).reshape(len(array), -1)
    # By bytes, since −0.0 equals zero.
    is_used = np.bitwise_or.reduce(rows.view(np.uint8), axis=0).tobytes()
    return rows[:, : -(-len(is_used.rstrip(b"\0")) // rows.itemsize)]


def save_arrays(arrays: Arrays, path: Path) -> None:
    """The empty part of a replay buffer is left out. To write it would take longer than a short run's training."""
    stored = dict(arrays)
    for name, array in arrays.items():
        if _is_large_carry(name, array):
            stored[name] = _without_trailing_zeros(array)
            stored[name + _SHAPE] = np.array(array.shape)
    with path.open("wb") as file:
        np.savez(file, allow_pickle=False, **stored)


def load_arrays(path: Path, is_wanted: Callable[[str], bool] = lambda name: True) -> Arrays:
    with _reading, np.load(path, allow_pickle=False) as archive:
        arrays = {name: archive[name] for name in archive if is_wanted(name)}
    for name in [name for name in arrays if name + _SHAPE in arrays]:
        rows = arrays[name]
        arrays[name] = np.zeros(arrays.pop(name + _SHAPE), rows.dtype)
        arrays[name].reshape(len(rows), -1)[:, : rows.shape[1]] = rows
    return arrays
