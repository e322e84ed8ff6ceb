"""Put runs and reports together: the tables, findings, figures, exports and the page."""
