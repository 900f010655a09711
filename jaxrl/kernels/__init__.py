"""Ways to repeat one pure step over many runs. Nothing here knows what the step does.

`program` traces the step to scalar operations. As in SIMD code, a lane is one of the many copies of those operations
that execute side by side, and each run has a lane. `xla` runs the lanes on any device, and `fused` runs them, or else
parts of the step, as GPU kernels.
"""
