"""Stands in for the kernel and the NPU behind it. It sees only device memory and ioctl arguments."""
