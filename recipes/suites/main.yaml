about: The published experiment, on real GRID and LibriSpeech. About 24 core-hours, less what results/ holds already.
size: main
reuse_published: true
groups:
  # The nominal workload. Where a system fails in it, it has five seeds.
  - {corpus: grid, recipes: [avec_ao, avec_av, mirgan], seeds: &five [0, 1, 2, 3, 4]}
  - {corpus: grid, recipes: [avec_vo, espnet_conformer, speech2c, w2v2_conformer, voicebox], seeds: &three [0, 1, 2]}

  # The sweep that chooses each hard workload, on seeds of its own and the validation split.
  - &sweep
    corpus: grid
    recipes: [w2v2_conformer]
    precisions: [fp16]
    stress: [15, 21, 28]
    seeds: [100, 101, 102]
    set: {sweep: true}
  - {<<: *sweep, recipes: [speech2c], stress: [5.5, 7.5, 10]}
