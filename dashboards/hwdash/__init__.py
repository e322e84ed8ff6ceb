"""Figures and the HTML page, drawn from prepared tables."""
