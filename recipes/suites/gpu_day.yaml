about: The main experiment at a middle size, on LibriSpeech's train-clean-100. About a day of one A100. Untried on a GPU.
size: gpu_day
resources: {gpus: 1, memory_gb: 16, hours: 2, gpu_memory_gb: 10}
corpora:
  librispeech-100: {kind: librispeech, download: [train-clean-100, dev-clean, test-clean]}
groups:
  # The nominal workload. The lip recipes run only where LRS is on disk.
  - corpus: librispeech-100
    recipes: [avec_ao, espnet_conformer, speech2c, w2v2_conformer, voicebox]
    seeds: &three [0, 1, 2]
    set: &hundred_hours {batches.subset: train-clean-100}
  - {corpus: lrs, recipes: [avec_vo, avec_av, mirgan], seeds: *three, optional: true}

  # The sweep climbs these rates while fp32 trains well. The last such rate is the hard workload.
  - &sweep
    corpus: librispeech-100
    recipes: &late [speech2c, w2v2_conformer, voicebox]
    variants: [reported]
    precisions: [fp32]
    seeds: [100, 101]
    set: {<<: *hundred_hours, sweep: true}
  - {<<: *sweep, stress: &rates [2, 2.8, 4, 5.6, 8, 11, 15]}
  - {<<: *sweep, stress: *rates, precisions: [bf16, fp16], seeds: [100]}  # only those beside the hard rate are run
  - {corpus: librispeech-100, recipes: *late, stress: hard, seeds: *three, set: *hundred_hours}

timed:
  - {recipes: [avec_ao, avec_vo, avec_av, espnet_conformer, mirgan, speech2c, voicebox, w2v2_conformer], seconds: 20}
