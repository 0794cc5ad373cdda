"""Maximum likelihood, REML and MAP, with the random effects integrated out by Laplace's method."""
