"""Ways to repeat one pure step over many runs. Nothing here knows what the step does.

`xla` repeats the step as written, on any device. `program` rewrites the whole loop as operations on scalars and tables.
As in SIMD code, a lane is one of the many copies of those operations that execute side by side, and each run has a
lane. `cpu` compiles the lanes through LLVM, and `gpu` runs them, or else parts of the step, as kernels.
"""
