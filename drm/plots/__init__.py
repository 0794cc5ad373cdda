"""Figures of a fit, in Matplotlib, which is imported on first use."""
