# A generator that is small enough to train on a CPU.
generator:
  size: 64
  width: 0.25
  prior: fitted
  steps: 2500
  batch: 16
  judged: 4
  learning_rate: 0.0003
  warm_up: 50
  warp: 1.5
  measured: 1000
