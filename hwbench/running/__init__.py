"""Carrying out a plan: worker processes, failures and resuming."""
