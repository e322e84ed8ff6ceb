"""The tables behind the terminal output, the figures and the page."""
