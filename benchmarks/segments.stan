data {
  int N, L, gaussian;
  real prior_sd;
  vector[N] x1, x2, slope_column, y;
  array[N] int bin_index;
}
transformed data {
  array[N] int events = to_int(to_array_1d(y));
}
parameters {
  vector[2] b;
  vector[L] level, slope;
  real<lower=0> sigma;
}
model {
  vector[N] eta = b[1] + b[2] * x1 + level[bin_index] .* x2 + slope[bin_index] .* slope_column;
  b ~ normal(0, prior_sd);
  level ~ normal(0, prior_sd);
  slope ~ normal(0, prior_sd);
  sigma ~ normal(0, 8);
  if (gaussian) y ~ normal(eta, sigma);
  else events ~ bernoulli_logit(eta);
}
