"""Ways to repeat one pure step over many runs. Nothing here knows what the step does.

`program` traces the step to scalar operations, one lane per run. `xla` runs those lanes on any device, and `fused`
runs them, or else parts of the step, as GPU kernels.
"""
