# mgcv, given each case's error model by hand. Arguments: the case, and the data, grid and result files.
suppressMessages(library(mgcv))
arguments <- commandArgs(trailingOnly = TRUE)
case <- arguments[1]
data <- read.csv(arguments[2])
grid <- read.csv(arguments[3])

# ti() is centered, so its p-value tests whether the coefficient of x is constant.
mean_formula <- y ~ x + ti(z, by = x, k = 10) + s(z)

fit_case <- function(rows) {
  rows <- rows[order(rows$z), ]
  if (!is.null(rows$unit)) rows$unit <- factor(rows$unit)
  rows$day <- factor(rows$z)
  rows$time <- as.integer(rows$day)
  rows$trend <- rows$x * (2 * rows$z - 1)
  fit_reml <- function(formula, ...) gam(formula, data = rows, method = "REML", ...)
  switch(sub("^[0-9]+ ", "", case),
    "independent" = fit_reml(mean_formula),
    "variance in x" = fit_reml(list(mean_formula, ~ s(x)), family = gaulss()),
    "noisy treatment" = fit_reml(list(mean_formula, ~x), family = gaulss()),
    "variance in z" = fit_reml(list(mean_formula, ~ s(z)), family = gaulss()),
    "series" = bam(mean_formula, data = rows, rho = rows$level[1]),
    "shared shock" = gamm(mean_formula, data = rows, random = list(day = ~1), method = "REML")$gam,
    "panel" = gamm(mean_formula,
      data = rows, random = list(unit = ~1), correlation = corAR1(form = ~time), method = "REML"
    )$gam,
    "overdispersion" = fit_reml(mean_formula, family = nb()),
    "sampling weights" = {
      fit <- gam(mean_formula, data = rows, weights = weight / mean(weight), method = "REML")
      fit$Vp <- vcov(fit, sandwich = TRUE)
      fit
    },
    "clusters" = gamm(mean_formula, data = rows, random = list(unit = pdDiag(~ x + trend)), method = "REML")$gam
  )
}

evaluate_seed <- function(rows) {
  varying <- fit_case(rows[rows$constant == 0, ])
  constant <- fit_case(rows[rows$constant == 1, ])
  build_rows <- function(x) predict(varying, data.frame(z = grid$z, x = x), type = "lpmatrix")
  map <- build_rows(1) - build_rows(0)
  if (!is.null(attr(map, "lpi"))) map[, attr(map, "lpi")[[2]]] <- 0
  error <- drop(map %*% coef(varying)) - grid$truth
  sd <- sqrt(rowSums((map %*% varying$Vp) * map))
  p_value <- summary(constant)$s.table[1, "p-value"]
  data.frame(coverage = mean(abs(error) < qnorm(0.975) * sd), size = as.numeric(p_value < 0.05), rmse = sqrt(mean(error^2)))
}

results <- lapply(split(data, data$seed), function(rows) tryCatch(evaluate_seed(rows), error = function(error) NULL))
failure_count <- sum(sapply(results, is.null))
if (failure_count > 0) message(case, ": ", failure_count, " data sets could not be fitted")
write.csv(do.call(rbind, results), arguments[4], row.names = FALSE)
