# Crossed random intercepts by lme4, for panels.py. A small fit first loads its code.
suppressMessages(library(lme4))
data <- read.csv(commandArgs(trailingOnly = TRUE)[1])
invisible(lmer(Reaction ~ Days + (1 | Subject), sleepstudy))
time <- system.time(row <- coef(summary(lmer(y ~ x + (1 | a) + (1 | b), data)))["x", ])
cat(sprintf('{"call_seconds": %f, "cpu_seconds": %f, "estimate": %.10g, "se": %.10g}\n', time[3], time[1] + time[2], row[1], row[2]))
