"""Families for proportions, and for successes out of trials."""
