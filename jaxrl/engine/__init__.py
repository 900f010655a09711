"""The one training loop, and what runs it over many runs: back ends, chunks, evaluation and exact scoring."""
