"""Real GPUs: their published times, the health check, and estimates of a job on each."""
