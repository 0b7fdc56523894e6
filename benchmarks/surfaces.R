# mgcv's surfaces on each data set of a CSV file. Arguments: "accuracy", input, grid, output; or "gam" or "bam", input.
suppressMessages(library(mgcv))
arguments <- commandArgs(trailingOnly = TRUE)
data_sets <- read.csv(arguments[2], colClasses = "numeric")
formulas <- list(s = y ~ s(u, v) + s(u, v, by = x), te = y ~ te(u, v, k = 12) + te(u, v, k = 12, by = x))
if (arguments[1] == "accuracy") {
  grid <- transform(read.csv(arguments[3]), x = 1)
  results <- list()
  for (data in split(data_sets, data_sets$set)) {
    for (name in names(formulas)) {
      # For a Gaussian outcome, bam maximizes the same REML criterion as gam, in less time.
      fit <- bam(formulas[[name]], data = data, method = "fREML")
      terms <- predict(fit, grid, type = "terms", se.fit = TRUE)
      results[[length(results) + 1]] <- data.frame(
        set = data$set[1], smoother = name, estimate = terms$fit[, 2], se = terms$se.fit[, 2]
      )
    }
  }
  write.csv(do.call(rbind, results), arguments[4], row.names = FALSE)
} else {
  time_fit <- function(threads) {
    if (arguments[1] == "gam") {
      system.time(gam(formulas$te, data = data_sets, method = "REML"))[["elapsed"]]
    } else {
      system.time(bam(formulas$te, data = data_sets, discrete = TRUE, nthreads = threads))[["elapsed"]]
    }
  }
  cat(sprintf('{"fit": %f}\n', min(sapply(c(1, 2), time_fit))))
}
