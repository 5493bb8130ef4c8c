"""Runs the arm64 package on Linux's own rocket driver under QEMU, with the simulator behind the NPU's registers."""
