about: The main experiment at a middle size, on LibriSpeech's train-clean-100. About a day of one A100. Untried on a GPU.
size: gpu_day
resources: {gpus: 1, memory_gb: 16, hours: 2}
corpora:
  librispeech-100: {kind: librispeech, download: [train-clean-100, dev-clean, test-clean]}
groups:
  # The nominal workload. The lip recipes run only where LRS is on disk.
  - corpus: librispeech-100
    recipes: [avec_ao, espnet_conformer, speech2c, w2v2_conformer, voicebox]
    seeds: &three [0, 1, 2]
    set: &hundred_hours {batches.subset: train-clean-100}
  - {corpus: lrs, recipes: [avec_vo, avec_av, mirgan], seeds: *three, optional: true}

  # The sweep climbs these rates until most reported runs turn NaN. If the fix trains there, that is the hard workload.
  - corpus: librispeech-100
    recipes: &late [speech2c, w2v2_conformer, voicebox]
    precisions: [fp16]
    stress: [2.8, 4, 5.6, 8, 11, 15, 21]
    seeds: [100, 101, 102]
    set: {<<: *hundred_hours, sweep: true}
  - {corpus: librispeech-100, recipes: *late, stress: hard, seeds: *three, set: *hundred_hours}

timed:
  - {recipes: [avec_ao, avec_vo, avec_av, espnet_conformer, mirgan, speech2c, voicebox, w2v2_conformer], seconds: 20}
