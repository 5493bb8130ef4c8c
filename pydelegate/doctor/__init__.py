"""The work of `pydelegate doctor`, which starts in `checkup`: it inspects a machine, and tests and times its NPU."""
