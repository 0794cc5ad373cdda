# Simulates two trees with traits, and stores phylolm's fits of them. Run in this folder: Rscript phylolm.R
library(ape)
library(phylolm)
set.seed(11)

trees <- list(ultrametric = rphylo(60, birth = 0.5, death = 0.1), uneven = rtree(60))
results <- list(phylolm = as.character(packageVersion("phylolm")))
for (name in names(trees)) {
  files <- paste0("phylolm_", name, c(".nwk", ".csv"))
  write.tree(trees[[name]], files[1], digits = 12)
  tree <- read.tree(files[1])
  height <- max(node.depth.edgelength(tree))

  x <- round(rnorm(60), 4)
  noise <- rTrait(1, tree, "OU", list(alpha = 1 / height, sigma2 = 2 / height)) + rnorm(60, sd = 0.25)
  traits <- data.frame(species = tree$tip.label, x = x, y = round(1 + 0.5 * x + noise, 4))
  write.csv(traits, files[2], row.names = FALSE, quote = FALSE)

  results[[name]] <- list(tree = files[1], data = files[2], height = height)
  for (model in c("lambda", "OUfixedRoot")) {
    fit <- phylolm(y ~ x, traits, tree, model = model)
    results[[name]][[model]] <- list(
      loglik = fit$logLik, coefficients = unname(coef(fit)), parameter = fit$optpar, sigma2 = fit$sigma2
    )
  }
}
jsonlite::write_json(results, "phylolm.json", auto_unbox = TRUE, digits = 12, pretty = TRUE)
