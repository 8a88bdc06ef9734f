about: The published experiment, on GRID and LibriSpeech. It quotes the published runs, and trains only the others.
size: main
reuse_published: true
resources: {gpu_memory_gb: 2}
corpora:
  librispeech: {kind: librispeech, download: [train-clean-5, test-clean], clips: librispeech-clips.txt}
# The rows stand in the order of their value, which is the order in which `measure-gpu` trains them.
groups:
  # The hard workload is five times as long as the nominal one. The sweep at the end chose its rate.
  - {corpus: grid, recipes: [w2v2_conformer], stress: [30], seeds: &three [0, 1, 2], set: &long {updates: 7500}}

  # The nominal workload.
  - {corpus: grid, recipes: [avec_ao], seeds: &five [0, 1, 2, 3, 4]}
  - {corpus: grid, recipes: [w2v2_conformer, speech2c, espnet_conformer, voicebox, mirgan, avec_vo], seeds: *three}
  - {corpus: grid, recipes: [avec_av], seeds: *five}
  - {corpus: librispeech, recipes: [w2v2_finetune], seeds: *three, resources: {memory_gb: 6, gpu_memory_gb: 12}}

  # The sweep has seeds of its own, and sees only the validation split. Only fp32 has a say.
  - &sweep {corpus: grid, recipes: [w2v2_conformer], variants: [reported], precisions: [fp32], seeds: [100, 101], set: {sweep: true}}
  - {<<: *sweep, stress: [11, 15, 21, 30, 42], set: {sweep: true, <<: *long}}

timed:
  - {recipes: [avec_ao, avec_vo, avec_av, espnet_conformer, mirgan, speech2c, voicebox, w2v2_conformer], seconds: 4}
  - {recipes: [w2v2_finetune], seconds: 4, set: {batches.seconds: 2}}
