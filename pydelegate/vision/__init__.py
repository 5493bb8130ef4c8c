"""Runs classifiers and detectors on photos and video, and reads their labels and truth."""
