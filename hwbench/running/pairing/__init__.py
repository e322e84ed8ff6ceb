"""Measure two versions of a repository in turn, for `run --against` and `bisect`."""
