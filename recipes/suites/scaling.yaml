about: When the Conformer first overflows in fp16, by the warm-up's slope, the width and the depth. About 1 core-hour.
size: main
reuse_published: true
# The rate rises for the whole run, by 1e-7 times the stress in each update. Heads are 64 wide.
groups:
  # The law is fitted on these.
  - &fitted
    corpus: grid
    recipes: [w2v2_conformer]
    variants: [reported]
    precisions: [fp16]
    stress: [640, 320, 160]
    seeds: [0, 1]
    tries_remedies: false
    set: &rising {updates: 20000, stop_at: 6000, schedule.warmup: 1, batches.joined: 0.015}
  - {<<: *fitted, set: {<<: *rising, model.blocks: 1}}
  - {<<: *fitted, set: &narrow {<<: *rising, model.width: 64, model.inner: 64, model.heads: 1}}
  - {<<: *fitted, set: {<<: *narrow, model.blocks: 1}}
  - {<<: *fitted, set: &wide {<<: *rising, model.width: 192, model.inner: 192, model.heads: 3}}
  - {<<: *fitted, set: {<<: *wide, model.blocks: 1}}

  # results/forecast.json foretold these: one wider, one deeper and one slower.
  - &other {<<: *fitted, stress: [320], set: {<<: *rising, model.width: 384, model.inner: 384, model.heads: 6}}
  - {<<: *other, set: {<<: *rising, model.blocks: 4}}
  - {<<: *other, stress: [40], set: {<<: *rising, stop_at: 20000}}

  # These change what the law leaves out: the batch, and upstream's weight decay.
  - {<<: *other, set: {<<: *rising, batches.enlarge: 2}}
  - {<<: *other, set: {<<: *rising, optimiser.kind: adamw, optimiser.weight_decay: 0.01}}

  # The same seed in fp32, until well after the overflow.
  - {<<: *other, precisions: [fp32], seeds: [0], set: {<<: *rising, stop_at: 2000}}
