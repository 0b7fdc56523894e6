# Point estimates of a line in each of L = 1..20 bins by mgcv's bam, for a Bernoulli outcome. Argument: a CSV file.
suppressMessages(library(mgcv))
data <- read.csv(commandArgs(trailingOnly = TRUE)[1], colClasses = "numeric")
seconds <- system.time(for (bin_count in 1:20) {
  data$bin <- cut(data$z, seq(0, 5, length.out = bin_count + 1), include.lowest = TRUE)
  data$xz <- data$x * data$z
  formula <- if (bin_count == 1) y ~ z + x + xz else y ~ z + s(bin, by = x, bs = "re", sp = 1e-6) + s(bin, by = xz, bs = "re", sp = 1e-6)
  suppressWarnings(bam(formula, family = binomial(), data = data, discrete = TRUE, nthreads = 2))
})[["elapsed"]]
cat(sprintf('{"seconds": %f}\n', seconds))
