about: Short runs with five seeds, and one whole run of each cell, at the tiny size on GRID and LibriSpeech. About 10 core-hours.
groups:
  # Stability at the nominal rate. AVEC fails within its first few updates or not at all.
  - corpus: grid
    recipes: [avec_ao, avec_vo, avec_av]
    seeds: &five [0, 1, 2, 3, 4]
    set: &avec {updates: 60, batches.seconds: 12, batches.joined: 0, decoding.babble_db: [], decoding.utterances: 20}
  - corpus: grid
    recipes: [mirgan, espnet_conformer]
    seeds: *five
    set: &short {updates: 100, batches.seconds: 8, decoding.babble_db: [], decoding.utterances: 8, decoding.beam: 1}
  # These two were reported to fail in pre-training, which is also where their remedies act.
  - corpus: grid
    recipes: [speech2c, w2v2_conformer]
    seeds: *five
    set: {<<: *short, pretraining.share: 0.99, pretraining.batches.seconds: 8}
  - corpus: grid
    recipes: [voicebox]
    seeds: *five
    set: {updates: 100, batches.seconds: 6, decoding.utterances: 4, decoding.ode_steps: 1}

  # Every remedy for AVEC's failure. The late failures are in the suite `ramps`.
  - {corpus: grid, recipes: [avec_ao, avec_av], variants: all, precisions: [fp16], seeds: *five, set: *avec}

  # Accuracy, at the full budget.
  - corpus: grid
    recipes: &all [avec_ao, avec_vo, avec_av, speech2c, voicebox, w2v2_conformer, mirgan, espnet_conformer]
  - {corpus: grid, recipes: [avec_ao], variants: [fixed], precisions: [fp32, fp16], seeds: [1, 2]}
  - {corpus: grid, recipes: [speech2c, w2v2_conformer], variants: [no_pretraining], precisions: [fp32]}

  # Throughput, at the recipe's own batch size.
  - corpus: grid
    recipes: *all
    seeds: [0, 1, 2]
    alone: true
    set: {updates: 20, decoding.babble_db: [], decoding.utterances: 1, decoding.beam: 1, decoding.ode_steps: 1}

  # Real speech of varied length, too little of it to recognise.
  - corpus: librispeech
    recipes: [avec_ao]
    precisions: [fp16]
    set: &brief {updates: 60, batches.joined: 0, decoding.babble_db: [], decoding.utterances: 3, decoding.beam: 1}
  - {corpus: librispeech, recipes: [speech2c, w2v2_conformer, espnet_conformer], variants: [fixed], precisions: [fp16], set: *brief}
  - corpus: librispeech
    recipes: [voicebox]
    variants: [fixed]
    precisions: [fp16]
    set: {updates: 60, batches.crop: 5, labels.teacher.updates: 60, decoding.utterances: 3, decoding.ode_steps: 1}
