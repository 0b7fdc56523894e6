# Seconds per outcome of a loop of bam with summary(), for the p-values. Arguments: a CSV file and the family.
# "same" has the basis and penalty of smooth="rw2" on 20 bins. "default" is mgcv's smaller one, of 10 functions.
suppressMessages(library(mgcv))
arguments <- commandArgs(trailingOnly = TRUE)
data <- read.csv(arguments[1], colClasses = "numeric")
outcomes <- setdiff(names(data), c("t", "x", "log_size"))
fit_outcome <- function(name, formula) {
  data$y <- data[[name]]
  summary(bam(formula, family = if (arguments[2] == "gaussian") gaussian() else nb(), data = data, discrete = TRUE))
}
time_loop <- function(formula) {
  fit_outcome(outcomes[1], formula)
  system.time(for (name in outcomes) fit_outcome(name, formula))[["elapsed"]] / length(outcomes)
}
same <- time_loop(y ~ s(t, bs = "ps", k = 23) + s(t, by = x, bs = "ps", k = 23))
cat(sprintf('{"same": %f, "default": %f}\n', same, time_loop(y ~ s(t) + s(t, by = x))))
