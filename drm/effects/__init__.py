"""The parts of a linear predictor: fixed regressions, and random blocks with their covariances."""
