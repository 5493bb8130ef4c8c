"""Facts about the RK3576's NPU, where it differs from the RK3588's."""
