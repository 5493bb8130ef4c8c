"""Times the board that this runs on, so that plans and estimates go by its own speed.

- `first_start` is the delegate's entry point. It measures once, and afterwards reads what `store` has kept.
- `board`, which `doctor` calls too, has `npu` time the jobs of `programs`, and `cpu` time one CPU core.
- `layers` times each layer of a compiled model, for `bench --layers`.

`npu/measurements.py` names the figures, and turns them into a Timing. docs/internals/cost.md has the method.
"""
