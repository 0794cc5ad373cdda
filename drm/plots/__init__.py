"""Figures of fits, drawn with Matplotlib. Each is also a method of a fit, and returns its axis or axes."""
