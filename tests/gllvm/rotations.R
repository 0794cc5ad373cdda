# Writes rotations.json: R's varimax and promax of arbitrary loadings. Run it in this folder.
set.seed(1)
cases <- lapply(list(c(6, 2), c(12, 3), c(20, 4)), function(size) {
  simple <- diag(size[2])[rep_len(seq_len(size[2]), size[1]), ] + matrix(rnorm(prod(size), sd = 0.3), size[1])
  loadings <- simple %*% qr.Q(qr(matrix(rnorm(size[2]^2), size[2])))
  rotated <- unclass(varimax(loadings, eps = 1e-15)$loadings)
  list(loadings = loadings, varimax = rotated, promax = unclass(promax(rotated)$loadings))
})
jsonlite::write_json(cases, "rotations.json", digits = 10)
