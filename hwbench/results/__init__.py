"""One result, and the specs, cells, columns and findings in which any report describes it."""
