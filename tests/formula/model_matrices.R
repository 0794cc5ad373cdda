# Writes model_matrices.json: R's designs for simulated rows, and for new rows that reach beyond them.
library(splines)
set.seed(1)
d <- expand.grid(a = c("p", "q", "r"), b = c("u", "v"), c = c("m", "n"), stringsAsFactors = FALSE)
d <- d[sample(c(1:12, 1:12)), ]
d$x <- round(rnorm(24), 2); d$z <- round(runif(24, 1, 9), 2); d$year <- sample(1990:2020, 24); d$l <- d$x > 0
new <- data.frame(a = c("r", "p", "q"), b = "v", c = c("m", "n", "m"), x = c(-4, 0.3, 5), z = c(0.5, 4, 9.9),
                  year = c(1980, 2000, 2030), l = TRUE)
formulas <- c(
  "1", "a * b * c", "0 + a:b", "a:b", "b:a + a", "a/b", "a/b/c", "(a + b)/x", "a/(b + x)", "b %in% a + a",
  "(a + b + c + x)^2", "(x + a + b)^3 - x:a:b", "a * b - a", "x:z + z:x", "z:x + a:x:z", "x:z + x:a", "0 + x:a + b",
  "0 + x:a + x:b", "x + a - 1", "-1 + x + 1", "x - 0", "0 + a + (0 + a):x + (0 + a):b", "0 + b + x:b", "l * x", "0 + l",
  "poly(year, 4)", "0 + a + a:poly(x, 2)", "poly(x, 2):b:poly(z, 2)", "poly(x, 1)", "poly(x, degree = 2, raw = TRUE)",
  "scale(x) + scale(z, center = FALSE) + scale(year, scale = FALSE)", "scale(log(z)) + scale(x, center = 1, scale = 2)",
  "bs(x)", "bs(x, df = 6)", "bs(z, knots = c(5, 3), degree = 2)", "0 + bs(x, df = 4, degree = 1, intercept = TRUE)",
  "bs(x, df = 5, Boundary.knots = c(-1, 1))", "ns(x)", "ns(x, 2)", "ns(x, 3)", "ns(year, df = 6)", "ns(z, knots = 3:5)",
  "0 + ns(x, df = 2, intercept = TRUE)", "0 + ns(x, df = 3, intercept = TRUE)", "0 + ns(x, df = 5, intercept = TRUE)",
  "ns(x, df = 4, Boundary.knots = c(-1, 1))", "I(-x^2) + I(2^-x) + I(z^2^0.5) + I(x * 1e3 + 1e5 + 1e-4)",
  "I(x * (z + year)) + I(x * z + year)", "I(year%%4) + I(year%/%4) + I(x/z/2) + I(x - z - 1)",
  "log(z) + log(z, 2) + sqrt(z) + plogis(x) + pnorm(x) + qlogis(z/10) + pmax(x, 0) + round(z) + sin(2 * pi * z)",
  "I(x > 0 & z < 5) + I(!l | z > 8) + (z > 4)", "I(a == \"p\") + I(a %in% c(\"p\", \"r\")) + as.numeric(l) + I(l * z)",
  "ifelse(x > 0, z, 0) + ifelse(z > 4, \"hi\", \"lo\")", "relevel(factor(a), ref = \"q\")", "factor(year%%2)",
  "factor(a, levels = c(\"r\", \"q\", \"p\"), labels = c(\"R\", \"Q\", \"P\"))", "cut(z, c(0, 3.5, 6, Inf))",
  "cut(z, c(0, 4, 9.9), right = FALSE, include.lowest = TRUE)", "x + offset(log(z)) + offset(x)"
)
cases <- lapply(formulas, function(text) suppressWarnings({
  frame <- model.frame(as.formula(paste("~", text)), d)
  fresh <- model.frame(terms(frame), new, xlev = .getXlevels(terms(frame), frame))
  X <- rbind(model.matrix(terms(frame), frame)[1:6, , drop = FALSE], model.matrix(terms(frame), fresh))
  jsonlite::toJSON(list(formula = jsonlite::unbox(text), names = colnames(X), rows = unname(X)), digits = I(11))
}))
columns <- function(frame) jsonlite::toJSON(as.list(frame))
cat('{"data": ', columns(d), ',\n"new": ', columns(new), ',\n"cases": [\n', paste(cases, collapse = ",\n"), "\n]}\n",
    sep = "", file = "model_matrices.json")
