"""Proves each program on the user's board before its first use, and works around what fails.

See docs/internals/check.md.
"""
