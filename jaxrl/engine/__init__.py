"""The one training loop, and what runs it over many runs: back ends, tiles and exact scoring."""
