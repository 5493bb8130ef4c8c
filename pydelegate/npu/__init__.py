"""Facts about Rockchip's NPUs and their kernel drivers."""
