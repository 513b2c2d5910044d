# Settings of the DVC pipeline, over the preset `dense`. docs/settings.md explains each.
seed: 0
faces:
  cropped: false
  skip_failed: false
channels:
  dense:
    feature:
      words: 200
      realign: 3
      outline: 0.5
    scorer:
      kind: whitened
      pca: 1000
      ridge: 0.4
      least_images: 1800
generator:
  scorer_pairs: 0
compute:
  workers: 1
sweep:
  trials: 6
  folds: 3
  space:  # overrides the values above; remove a key to fix its value
    words: [100, 200]
    pca: [700, 1000]
    ridge: [0.2, 0.4, 0.8]
report:
  ranks: [1, 5, 10, 20, 40]
  fars: [0.01, 0.001]
  fpirs: [0.1, 0.01]
