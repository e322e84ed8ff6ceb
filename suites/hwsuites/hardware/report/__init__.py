"""What the hardware benchmarks' results mean. No torch is imported here."""
