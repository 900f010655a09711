"""Bridges to other libraries: Gymnasium and Optuna."""
