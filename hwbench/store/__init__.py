"""The run format: its schema, its files and its export."""
