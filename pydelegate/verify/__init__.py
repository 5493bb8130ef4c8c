"""The check: runs each compiled program on the user's board before its first use, and works around what fails.

The delegate calls it after each compile, unless the device is this process's own simulator or `verify:0` is given.
Read it in this order. docs/internals/check.md has the tolerances, and what the check cannot see.

- `plans` is the entry point. It compiles, has each program verified, and compiles again until all of them pass.
- `rehearsal` first runs a program on a virtual board, so that a fault of ours is never laid to the real one.
- `verifier` checks one program. `layers` makes a job of each layer, `shadow` holds the simulator's copy of the board's
  memory, and `values` says how far the two may differ.
- `busy_files` reaches every core of rocket, which lets no job name one.
- `workarounds` decides what to do without after each failure, and words the notice. `report` saves the evidence.
- `hangs` stands before every job, and limits how often a board may hang. `verdicts` keeps all that on disk.
- `cases` has small graphs for each of the compiler's strategies, which `doctor` puts through the same verifier.
"""
