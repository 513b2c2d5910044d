# Settings of the DVC pipeline, over the preset `person`. docs/settings.md explains each.
seed: 0
faces:
  cropped: false
  skip_failed: false
channels:
  sface:
    scorer: {pca: 380, ridge: 0.3}
  adapted:
    feature:
      tuning: {steps: 180, epochs: 8, learning_rate: 0.007, teacher: 1}
    weight: 0.8
  dlib:
    weight: 0.45
  dense:
    weight: 0.4
generator:
  scorer_pairs: 0
compute:
  workers: 1
sweep:
  trials: 8
  folds: 3
  folds_used: 1
  rungs: [0.25]
  space:  # overrides the values above; remove a key to fix its value
    tuning.learning_rate: [0.004, 0.007, 0.012]
    teacher: [0.5, 1, 2]
    sface.scorer.pca: [280, 380]
    adapted.weight: [0.6, 0.8, 1.1]
    dlib.weight: [0.3, 0.45, 0.6]
    dense.weight: [0.2, 0.4, 0.6]
report:
  ranks: [1, 5, 10, 20, 40]
  fars: [0.01, 0.001]
  fpirs: [0.1, 0.01]
