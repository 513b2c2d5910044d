# The DVG paper: LightCNN, fine-tuned on real and generated pairs.
channels:
  network:
    feature: {kind: network}
    scorer: {kind: cosine}
sweep:
  trials: 16
  folds: 5
  folds_used: 1
  rungs: [0.1, 0.3, 1]
  space:
    lambda1: [15, 50, 150, 500, 1500]
    lambda2: [5, 50, 500, 5000]
    lambda3: [100, 1000, 10000]
    lambda4: [0.2, 2, 20, 200]
    alpha1: [0.0003, 0.001, 0.003, 0.01]
