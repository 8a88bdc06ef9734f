about: Every recipe at its full budget on real GRID clips, and AVEC's failure in each precision. About 2 core-hours.
groups:
  # Accuracy.
  - corpus: grid
    recipes: [avec_ao, avec_vo, avec_av, speech2c, voicebox, w2v2_conformer, mirgan, espnet_conformer]
    variants: [fixed]
    precisions: [fp32]
  - {corpus: grid, recipes: [avec_ao], precisions: [fp16]}
  - {corpus: grid, recipes: [speech2c, w2v2_conformer], variants: [no_pretraining], precisions: [fp32]}
  # Stability. AVEC fails within its first few updates or not at all, so a short budget shows it.
  - corpus: grid
    recipes: [avec_ao, avec_vo, avec_av]
    set: &short {updates: 60, batches.seconds: 12, batches.joined: 0, decoding.babble_db: [], decoding.utterances: 20}
  - {corpus: grid, recipes: [avec_ao], variants: all, precisions: [fp16], set: *short}
