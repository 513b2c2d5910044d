vars:
  # A directory of images whose manifest.csv has a `split` column. This one is drawn by the stage `synthesize`.
  - data: experiment/synthetic
  # Or dense with params-dense.yaml; bovw with params-bovw.yaml; dvg or dvg-small with params-dvg.yaml.
  - preset: person
  - settings: params.yaml

stages:
  synthesize:
    cmd: hfr synthesize experiment/synthetic
    deps: [hfr_core/datasets/synthetic.py]
    outs: [experiment/synthetic]

  # The descriptors and portraits stay in the workspace, keyed by content. DVC tracks their fingerprint.
  extract:
    cmd: hfr extract "${data}/manifest.csv" --preset ${preset} --params ${settings} --out experiment/descriptors.json
    deps: ["${data}", hfr_core]
    params:
      - ${settings}: [faces, channels, generator]
    outs: [experiment/descriptors.json]

  sweep:
    cmd: hfr sweep "${data}/manifest.csv" --preset ${preset} --params ${settings} --out experiment/sweep
    deps: [experiment/descriptors.json, hfr_core, flows/integrations/ray/sweep.py]
    params:
      - ${settings}: [seed, faces, channels, generator, compute, sweep]
    outs: [experiment/sweep/winner.yaml, experiment/sweep/trials.json]

  # A generator and its sample sheet resemble real people, so .dvcignore keeps them out of the cache.
  train:
    cmd: >-
      hfr train "${data}/manifest.csv" --preset ${preset} --params ${settings} --params experiment/sweep/winner.yaml
      --out experiment/model
    deps: ["${data}", experiment/descriptors.json, experiment/sweep/winner.yaml, hfr_core]
    params:
      - ${settings}: [seed, faces, channels, generator, compute, report]
    outs: [experiment/model]

  evaluate:
    cmd: hfr evaluate "${data}/manifest.csv" --model experiment/model --params ${settings} --out experiment/report
    deps: ["${data}", experiment/model, hfr_core]
    params:
      - ${settings}: [report]
    outs: [experiment/report]

metrics: [experiment/report/metrics.json]

plots:
  - experiment/report/cmc.csv:
      title: Cumulative match on ${data}
      x: rank
      y: identification_rate
  - experiment/report/roc.csv:
      title: Verification on ${data}
      x: false_accept_rate
      y: verification_rate
