# The bag-of-visual-words paper: histograms of PHOW descriptors, scored by LDA.
include: [_small-generator]
channels:
  bovw:
    feature: {kind: bovw}
    scorer: {kind: lda}
sweep:
  space:
    words: [300, 600, 1000]
    pca: [20, 40, 80, 160]
    layout: [scales, spatial]
    square_root: [false, true]
    scorer.kind: [lda, kissme, joint_bayesian]
