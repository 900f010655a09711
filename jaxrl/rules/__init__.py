"""Array mathematics that agents share. Nothing here holds an environment or runs a loop over time."""
