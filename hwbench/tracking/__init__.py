"""Judge one set of runs against another, and find the changes in a history."""
