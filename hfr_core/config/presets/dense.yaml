# Orientation and visual-word histograms on a grid, scored by the whitened cosine.
include: [_small-generator]
channels:
  dense:
    feature: {kind: dense}
    scorer: {kind: whitened, pca: 1000, ridge: 0.4, least_images: 1800}
sweep:
  trials: 6
  space:
    words: [100, 200]
    pca: [700, 1000]  # keeps the template length within 1,024
    ridge: [0.2, 0.4, 0.8]
