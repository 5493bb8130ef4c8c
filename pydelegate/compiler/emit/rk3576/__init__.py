"""Emits the RK3576's registers, for 8-bit tasks.

Where boards have run one form and the vendor emits another, it emits the boards'.
"""
