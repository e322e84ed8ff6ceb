"""The benchmark protocol, and the way from a suite file to cases."""
