# The default. Every network has weights whose license allows commercial use. docs/person.md explains each channel.
include: [_small-generator]
channels:
  sface:
    feature: {kind: frozen, backbone: sface, int8: true}
    scorer: {kind: whitened, pca: 380, ridge: 0.3, least_images: 300, max_images: 4000}
    mirror: true
  adapted:
    feature: {kind: adapted, backbone: sface, int8: true}
    scorer: {kind: whitened, pca: 128, ridge: 0.3, max_images: 4000}
    weight: 0.8
    mirror: true
  dlib:
    feature: {kind: frozen, backbone: dlib, int8: true}
    scorer: {kind: whitened, pca: 150, ridge: 0.5, least_images: 300, max_images: 4000}
    weight: 0.45
    mirror: true
  dense:
    feature: {kind: dense, words: 0}
    scorer: {kind: whitened, pca: 234, ridge: 0.4, least_images: 1800, max_images: 4000}
    weight: 0.4
    mirror: true
  photo:
    feature: {kind: photo, backbone: sface, int8: true}
    scorer: {kind: cosine}
sweep:
  trials: 8
  folds_used: 1
  rungs: [0.25]
  space:
    tuning.learning_rate: [0.004, 0.007, 0.012]
    teacher: [0.5, 1, 2]
    sface.scorer.pca: [280, 380]  # keeps the template length within 1,024
    adapted.weight: [0.6, 0.8, 1.1]
    dlib.weight: [0.3, 0.45, 0.6]
    dense.weight: [0.2, 0.4, 0.6]
