# Writes quadrature.json: simulated binary data, and lme4's fit with 25 points.
set.seed(1)
g <- rep(1:80, times = rep(2:5, 20))
x <- round(rnorm(length(g)), 3)
y <- rbinom(length(g), 1, plogis(-0.4 + 0.9 * x + rnorm(80, 0, 1.8)[g]))
fit <- lme4::glmer(y ~ x + (1 | g), family = binomial, nAGQ = 25)
jsonlite::write_json(list(
  data = list(g = g, x = x, y = y), loglik = as.numeric(logLik(fit)), coef = unname(lme4::fixef(fit)),
  error = unname(sqrt(diag(as.matrix(vcov(fit))))), sd = unname(lme4::getME(fit, "theta"))
), "quadrature.json", digits = NA, auto_unbox = TRUE)
