# SFace without fine-tuning, scored by the cosine. `int8: false` gives OpenCV's exact embeddings.
channels:
  embedding:
    feature:
      kind: network
      backbone: sface
      int8: true
      tuning: {loss: contrastive, steps: 0, generated: 0, shift: 5, warp: 3}
    scorer: {kind: cosine}
sweep:
  space:
    pca: [40, 80, 128]
    scorer.kind: [cosine, lda, joint_bayesian]
