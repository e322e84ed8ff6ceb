"""What the system, NVML and the vendors say about a machine. None of it needs torch."""
