"""Put runs and topics together: the tables, findings, figures, exports and the page."""
