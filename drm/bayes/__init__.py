"""Priors, the NumPyro model function, and NUTS."""
