"""The one training loop, and what runs it over many runs: back ends, chunks and exact scoring."""
