about: The published results, on real GRID and LibriSpeech. About 13 core-hours, less what results/ holds already.
reuse_published: true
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
    set: &pretraining {<<: *short, pretraining.share: 0.99, pretraining.batches.seconds: 8}
  - corpus: grid
    recipes: [voicebox]
    seeds: *five
    set: &voicebox {updates: 100, batches.seconds: 6, decoding.utterances: 4, decoding.ode_steps: 1}

  # The ladder. The fix joins it on the rungs where `reported` fails.
  - &ladder
    corpus: grid
    recipes: [speech2c, w2v2_conformer]
    variants: [reported]
    precisions: [fp16]
    stress: [10, 30, 100, 300]
    seeds: *five
    set: *pretraining
  - {<<: *ladder, recipes: [w2v2_conformer], variants: [fixed], stress: [100]}
  - {<<: *ladder, recipes: [mirgan], stress: [10, 30, 100], set: *short}
  - {<<: *ladder, recipes: [mirgan], variants: [fixed], stress: [30], set: *short}
  - {<<: *ladder, recipes: [mirgan], precisions: [bf16], stress: [30], set: *short}  # whose sigmoid saturates soonest
  - {<<: *ladder, recipes: [voicebox], stress: [3, 10], set: *voicebox}

  # Every remedy, and the other precisions, on the lowest rung where the most seeds fail.
  - {<<: *ladder, recipes: [avec_ao, avec_av], variants: all, stress: [1], set: *avec}
  - &adversarial {<<: *ladder, recipes: [mirgan], variants: all, stress: [100], set: *short}
  - {<<: *adversarial, variants: [reported, fixed], precisions: [fp32, bf16]}
  - &generative {<<: *ladder, recipes: [voicebox], variants: all, stress: [10], set: *voicebox}
  - {<<: *generative, variants: [reported], precisions: [fp32, bf16]}
  - &waveform {<<: *ladder, stress: [300], variants: [fixed, lower_lr, clip]}
  - {<<: *waveform, recipes: [speech2c], variants: [wavlm, large_batch, better_labels, pre_norm, finite_mask]}
  - {<<: *waveform, variants: [reported], precisions: [fp32, bf16]}

  # On the waveform the front end overflows first. On log-mel frames the attention does, which is what the fixes are for.
  - &log_mel {<<: *ladder, size: tiny_log_mel, stress: [100, 300]}
  - {<<: *log_mel, recipes: [w2v2_conformer], variants: [fixed]}
  - &contrastive
    <<: *log_mel
    recipes: [w2v2_conformer]
    stress: [300]
    variants: [scale_first, wavlm, lower_lr, clip, large_batch, fp32_softmax, autocast, finite_mask, rope]
  - {<<: *contrastive, variants: [reported], precisions: [bf16]}
  # Only three of the first five seeds fail, against which no remedy could be shown to work.
  - {<<: *log_mel, recipes: [speech2c], variants: [reported, fixed], stress: [300], seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]}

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
