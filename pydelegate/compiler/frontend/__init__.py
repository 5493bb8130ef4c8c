"""Turns TFLite's graph into the compiler's own: folds constants, finds idioms, and reads each node or refuses it."""
