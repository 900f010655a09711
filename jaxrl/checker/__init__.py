"""`check_env` and `check_agent`, and plain messages for mistakes in a user's JAX code."""
