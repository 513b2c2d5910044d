# A frozen ONNX face model. It needs the settings `file`, `mean` and `scale`.
channels:
  onnx:
    feature: {kind: onnx}
    scorer: {kind: cosine}
sweep:
  space:
    pca: [20, 40, 80, 160]
    scorer.kind: [cosine, lda, joint_bayesian]
