"""Bringing a study's description from an earlier format to the present one."""

from typing import Any

FORMAT = 2

# Format 1 went by class names. These were private, and every agent's state was called State.
_RENAMED = {
    "_Learned": "LearnedPolicy",
    "_BoxIndex": "BoxIndex",
    "_TileIndex": "TileIndex",
    "_Perceptron": "Perceptron",
    "_Applied": "LinenModule",
}
_STATE_WITH_FIELD = {
    "draft": "DirectState",
    "foreseen": "TDState",
    "turn": "ActiveADPState",
    "sampled": "BayesState",
    "promised": "SarsaState",
    "actor_trace": "ActorCriticState",
    "replay": "DQNState",
    "baseline": "ReinforceState",
    "unit": "PPOState",
    "luck": "PegasusState",
    "asked": "CloningState",
    "mixture": "FeatureMatchingState",
    "descent": "MaxEntropyState",
}


def migrated(manifest: dict[str, Any]) -> dict[str, Any]:
    """The description in a manifest of any format."""
    if manifest["format"] == FORMAT:
        return manifest["study"]
    # Format 1 did not record what the user's code computed, so no study that has any is the same as one of those.
    return _from_format_1(manifest["study"]) | {"code": {}}


def _from_format_1(node: Any) -> Any:
    match node:
        case list():
            return list(map(_from_format_1, node))
        case {"function": "_itself"}:
            return {"type": "StateIndex", "fields": {}}
        case {"function": str(name)}:
            return {"function": name}
        case {"type": str(name), "fields": dict(fields)}:
            if name == "State":
                name = next(_STATE_WITH_FIELD[field] for field in fields if field in _STATE_WITH_FIELD)
            return {"type": _RENAMED.get(name, name), "fields": _values(fields)}
        case dict():
            return _values(node)
    return node


def _values(mapping: dict[str, Any]) -> dict[str, Any]:
    return {name: _from_format_1(value) for name, value in mapping.items()}
