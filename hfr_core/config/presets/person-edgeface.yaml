# `person` plus EdgeFace-Base, whose weights are for non-commercial use only. It needs the extra `hub`.
include: [person]
channels:
  sface:
    scorer: {pca: 200}
  dlib:
    scorer: {pca: 90}
  dense:
    scorer: {pca: 90}
  edgeface_maps:
    feature: {kind: frozen, backbone: edgeface_base}
    scorer: {kind: whitened, pca: 180, ridge: 0.3, least_images: 300, max_images: 4000}
    weight: 0.6
    mirror: true
  edgeface:
    feature:
      kind: adapted
      backbone: edgeface_base
      tuning: {learning_rate: 0.004}
    scorer: {kind: whitened, pca: 200, ridge: 0.5, max_images: 4000}
    mirror: true
sweep:
  space:
    edgeface.feature.tuning.learning_rate: [0.002, 0.004, 0.007]
    edgeface.feature.tuning.teacher: [0.5, 1, 2]
    edgeface.weight: [0.7, 1, 1.5]
    edgeface_maps.weight: [0.3, 0.6, 1]
    dense.weight: [0.2, 0.4, 0.6]
