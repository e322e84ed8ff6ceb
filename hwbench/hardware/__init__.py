"""What a device is, and how much of it this process may use."""
