# DVG at a size that trains on a CPU, with dlib's face network.
include: [dvg, _small-generator]
channels:
  network:
    feature:
      backbone: dlib
      tuning: {loss: contrastive, steps: 400, shift: 5, warp: 3}
sweep:
  trials: 6
  folds: 3
  rungs: [0.05, 0.2]
