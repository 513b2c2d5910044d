# The dense feature and the feature maps of a frozen face network, with fitted channel weights.
include: [_small-generator]
channels:
  dense:
    feature: {kind: dense}
    scorer: &scorer {kind: whitened, pca: 511, ridge: 0.4, least_images: 1800}
    weight: fitted
  network:
    feature:
      kind: network
      backbone: dlib
      maps: true
      realign: 3
      tuning: {loss: contrastive, steps: 0, shift: 5, warp: 3}
    scorer: *scorer
    weight: fitted
sweep:
  trials: 6
  space:
    words: [100, 200]
    dense.scorer.pca: [350, 511]  # the two together keep the template length within 1,024
    network.scorer.pca: [350, 511]
