"""Finding agents and environments by name."""
