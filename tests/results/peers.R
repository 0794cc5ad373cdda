# Simulates the data in peers.json, and records what lme4, lmerTest, glmmTMB and metafor make of them.
# Run in this folder: Rscript peers.R
suppressMessages({library(lmerTest); library(glmmTMB); library(metafor); library(jsonlite)})
set.seed(7)

g <- rep(1:15, sample(4:12, 15, replace = TRUE))
n <- length(g)
d <- data.frame(g = paste0("g", g), h = paste0("h", sample(8, n, replace = TRUE)), x = round(rnorm(n), 3))
d$z <- round(rnorm(15), 3)[g]
d$f <- sample(c("a", "b", "c"), n, replace = TRUE)
b <- matrix(rnorm(30), 15) %*% chol(matrix(c(1, 0.25, 0.25, 0.4), 2))
h <- rnorm(8)[factor(d$h)]
d$y <- round(1 + 0.5 * d$x + 0.4 * d$z + 0.5 * (d$f == "b") + b[g, 1] + b[g, 2] * d$x + 0.15 * h + rnorm(n, sd = 0.8), 3)
d$noise <- round(rnorm(n), 3)
d$effort <- sample(1:3, n, replace = TRUE)
d$count <- rpois(n, d$effort * exp(0.5 + 0.3 * d$x + 0.6 * b[g, 1]))
d$patchy <- rbinom(n, 1, 0.75) * rnbinom(n, mu = exp(1.5 + 0.3 * d$x + 0.5 * b[g, 1]), size = 3)
d$hits <- rbinom(n, 10, plogis(0.5 * d$x + 0.7 * b[g, 1]))
new <- data.frame(
  g = c("g1", "g2", "g15", "g7"), h = c("h1", "h8", "h2", "h2"), x = c(-1, 0, 2.5, 0.3), z = c(0, 1, -1, 0.5),
  f = c("a", "b", "c", "a"), effort = c(1, 2, 3, 10)
)

profiled <- function(formula, family = "gaussian") {
  fit <- if (family == "gaussian") lme4::lmer(as.formula(formula), d, REML = FALSE) else {
    glmer(as.formula(formula), d, family = family, control = glmerControl(tolPwrss = 1e-12))
  }
  limits <- suppressMessages(confint(fit, signames = FALSE, devtol = 1e-6))
  list(formula = formula, family = family, names = rownames(limits), limits = unname(limits))
}

satterthwaite <- function(formula, reml) {
  table <- coef(summary(lmer(as.formula(formula), d, REML = reml)))
  list(formula = formula, method = if (reml) "reml" else "ml", df = unname(table[, "df"]))
}

predicted <- function(formula, family, name, zi = "~0", disp = "~1", reml = FALSE) {
  fit <- glmmTMB(as.formula(formula), d, family, as.formula(zi), as.formula(disp), REML = reml)
  both <- function(...) unname(lapply(predict(fit, se.fit = TRUE, ...)[1:2], as.vector))
  # Under REML, predict(re.form = NA) estimates the coefficients again without the effects, so use the fit's own.
  x <- model.matrix(delete.response(terms(fit)), new)
  population <- if (reml) list(c(x %*% fixef(fit)$cond), sqrt(diag(x %*% vcov(fit)$cond %*% t(x)))) else both(new, re.form = NA)
  effects <- as.data.frame(ranef(fit))
  list(
    formulas = I(c(formula, if (zi != "~0") paste("zi", zi), if (disp != "~1") paste("sigma", disp))),
    family = name, method = if (reml) "reml" else "ml",
    link = both(new), mean = both(new, type = "response"), population = population,
    fitted = both(type = "response"),
    effects = effects[effects$grpvar == "g" & effects$component == "cond", c("term", "grp", "condval", "condsd")]
  )
}

write_json(digits = 8, auto_unbox = TRUE, dataframe = "columns", path = "peers.json", list(
  versions = sapply(c("lme4", "lmerTest", "glmmTMB", "metafor"), function(p) as.character(packageVersion(p)), simplify = FALSE),
  data = d, new = new, I2 = rma(y, effort / 2, mods = ~x, data = d)$I2,
  profiles = list(
    profiled("y ~ x + z + (1 + x | g)"), profiled("y ~ x + (1 | g) + (1 | h)"), profiled("noise ~ x + (1 | g)"),
    profiled("count ~ x + offset(log(effort)) + (1 | g)", "poisson"),
    profiled("cbind(hits, 10 - hits) ~ x + (1 | g)", "binomial")
  ),
  satterthwaite = list(satterthwaite("y ~ x + z + f + (1 + x | g)", TRUE), satterthwaite("y ~ x + z + (1 | g)", FALSE)),
  predictions = list(
    predicted("y ~ poly(x, 2) + f + (1 + x | g)", gaussian, "gaussian", disp = "~x"),
    predicted("y ~ x + z + (1 + x | g) + (1 | h)", gaussian, "gaussian", reml = TRUE),
    predicted("count ~ x + offset(log(effort)) + (1 | g)", poisson, "poisson"),
    predicted("patchy ~ x + (1 | g)", nbinom2, "nbinom2", zi = "~x"),
    predicted("cbind(hits, 10 - hits) ~ x + f + (1 | g)", binomial, "binomial")
  )
))
