# The minimum of three timings of bam, with one varying coefficient. Arguments: a CSV file and the family.
suppressMessages(library(mgcv))
arguments <- commandArgs(trailingOnly = TRUE)
data <- read.csv(arguments[1], colClasses = "numeric")
family <- if (arguments[2] == "gaussian") gaussian() else binomial()
time_fit <- function(threads) {
  formula <- y ~ x1 + s(x1, by = x2, bs = "cr", k = 20)
  system.time(bam(formula, family = family, data = data, discrete = TRUE, nthreads = threads))[["elapsed"]]
}
cat(sprintf('{"fit": %f}\n', min(sapply(c(1, 1, 2), time_fit))))
