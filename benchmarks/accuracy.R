# mgcv's default and adaptive smoothers on each data set of a CSV file. Arguments: input, output, family.
suppressMessages(library(mgcv))
arguments <- commandArgs(trailingOnly = TRUE)
data_sets <- read.csv(arguments[1])
family <- if (arguments[3] == "gaussian") gaussian() else binomial()
grid <- seq(0.05, 4.95, length.out = 200)
formulas <- list(default = y ~ x1 + s(x1, by = x2), adaptive = y ~ x1 + s(x1, by = x2, bs = "ad", k = 40))
results <- list()
for (data in split(data_sets, data_sets$set)) {
  for (name in names(formulas)) {
    fit <- suppressWarnings(gam(formulas[[name]], family = family, data = data, method = "REML"))
    terms <- suppressWarnings(predict(fit, data.frame(x1 = grid, x2 = 1), type = "terms", se.fit = TRUE))
    results[[length(results) + 1]] <- data.frame(
      set = data$set[1], smoother = name, estimate = terms$fit[, 2], se = terms$se.fit[, 2]
    )
  }
}
write.csv(do.call(rbind, results), arguments[2], row.names = FALSE)
