"""Finding each run of a saved study in a larger one. If any is missing, or would differ, the larger one is refused."""

import collections
import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxrl.approximators import with_network_for
from jaxrl.core import paths
from jaxrl.core.batches import Batch
from jaxrl.engine.job import code_hashes
from jaxrl.interface.adapters import as_environment
from jaxrl.study import encoding, storage
from jaxrl.study.configuration import Configuration, configurations
from jaxrl.study.encoding import Absent, Encoder
from jaxrl.study.folder import Folder, Manifest, differences
from jaxrl.study.gathering import group_positions
from jaxrl.study.grouping import Grouping
from jaxrl.study.plan import Plan
from jaxrl.study.results import Results
from jaxrl.study.space import describe

_FIXED = "backend", "evaluation_episodes", "watch", "float64"
# A refusal names the fields in which a lost configuration differs from the nearest of this many.
_MOST_COMPARED = 1000


class Match(NamedTuple):
    """For each configuration and each seed of the earlier study, its place in the larger one."""

    positions: np.ndarray
    seed_places: np.ndarray


def match(folder: Folder, manifest: Manifest, earlier: Results, grouping: Grouping) -> Match:
    """`earlier` has this `manifest`, and was loaded with the larger study's classes and functions."""
    _require_same_options(folder, manifest, earlier, grouping.plan)
    found = Match(_positions(folder, earlier.plan, grouping.configs), _seed_places(folder, earlier.plan, grouping.plan))
    # Loading put this call's objects in the place of the stored ones by name, whatever they now hold.
    if {"agent", "env", "values"} & set(differences(storage.description(earlier.plan, Encoder()), manifest)):
        raise storage.changed_code_error(folder)
    for number, positions in enumerate(group_positions(earlier.places)):
        if _code_of(grouping, found.positions[positions]) != earlier.plan.code.get(str(number), {}):
            raise storage.changed_code_error(folder)
    if grouping.start_hash(*found) != earlier.plan.start_hash:
        raise folder.refusal("it differs in start_from")
    return found


def _require_same_options(folder: Folder, manifest: Manifest, earlier: Results, plan: Plan) -> None:
    if changed := [name for name in differences(storage.description(plan, Encoder()), manifest) if name in _FIXED]:
        raise folder.refusal(f"it differs in {', '.join(changed)}")
    if earlier.fresh_runs is not None:
        raise folder.refusal("it is a search, which cannot grow")
    if earlier.run_options.keep_buffers and not plan.run_options.keep_buffers:
        raise folder.refusal("it keeps its buffers, which this call would drop", "Give keep_buffers or --keep-buffers.")
    before = earlier.run_options.budget
    budget = plan.run_options.budget
    if budget.unit != before.unit or budget.total < before.total:
        raise folder.refusal(
            f"its budget is {before.total:,} {before.unit}s", "Give at least that many, or another folder."
        )
    if not np.array_equal(budget.marks[: before.reports], before.marks):
        raise folder.refusal(
            f"it has {before.reports:,} reports in its budget, and those cannot change",
            "Leave out reports, or give another folder.",
        )


def _seed_places(folder: Folder, earlier: Plan, plan: Plan) -> np.ndarray:
    places = {seed: place for place, seed in enumerate(plan.run_options.seeds)}
    seeds = earlier.run_options.seeds
    if lost := [seed for seed in seeds if seed not in places]:
        raise folder.refusal(
            f"this call leaves out {len(lost):,} of its {len(seeds):,} seeds, such as {lost[0]}",
            "Include them all, or give another folder.",
        )
    return np.array([places[seed] for seed in seeds])


def _positions(folder: Folder, earlier: Plan, configs: Sequence[Configuration]) -> np.ndarray:
    """Configurations are matched by what they are, however their axes arrive at them."""
    for part in encoding.contents([earlier.base, [dict(axis.columns) for axis in earlier.space.axes]]):
        if isinstance(part, Absent):
            raise folder.refusal(f"it uses {part.name}, and this call does not")
    earlier_configs = configurations(earlier.base, earlier.space)
    encode = Encoder()
    # Each entry holds its object too, so that its `id` is not used again.
    texts: dict[int, tuple[object, str]] = {}

    def content(config: Configuration) -> tuple[str, ...]:
        agent = with_network_for(as_environment(config.env).observation_space, config.agent)
        parts = agent, config.env, config.evaluation_env
        for part in parts:
            if id(part) not in texts:
                texts[id(part)] = part, json.dumps(encode(part))
        return tuple(texts[id(part)][1] for part in parts)

    unmatched = collections.defaultdict(list)
    for position, config in enumerate(configs):
        unmatched[content(config)].append(position)
    positions = []
    for config in earlier_configs:
        if not (same := unmatched[content(config)]):
            raise folder.refusal(
                f"this call leaves out its runs with {_distinguishing_fields(config, configs)}",
                "Include those values, or give another folder.",
            )
        positions.append(same.pop(0))
    return np.array(positions)


def _distinguishing_fields(lost: Configuration, configs: Sequence[Configuration]) -> str:
    """Those in which it differs from the configuration that is most like it."""

    def settings(config: Configuration) -> dict[paths.Path, str]:
        """A component goes by its class, since its fields follow it."""
        walked = {path: value for path, _, value in paths.walk(config)}
        components = {path[:-1] for path in walked}
        return {path: type(value).__name__ if path in components else describe(value) for path, value in walked.items()}

    own = settings(lost)

    def differing(config: Configuration) -> list[paths.Path]:
        other = settings(config)
        found = [path for path in own if own[path] != other.get(path)]
        return [path for path in found if path[:-1] not in found]

    fewest = min(map(differing, configs[:_MOST_COMPARED]), key=len)
    return ", ".join(f"{'.'.join(path)}={own[path]}" for path in fewest) or "other data, or with repeated values"


def _code_of(grouping: Grouping, positions: np.ndarray) -> dict[str, str | None] | None:
    """The hashes that these configurations would have as a group of their own, or None if they could not be one."""
    jobs = [grouping.jobs[number] for number in np.unique(grouping.places[positions, 0])]
    if not any(value for job in jobs for value in job.code.values()):
        return {}
    if len(jobs) > 1:
        return None
    experiments = [grouping.experiments[position] for position in positions]
    return code_hashes(Batch.of(experiments), experiments[0])
