about: Fine-tuning wav2vec2-base-960h on GRID, and how a key bias drifts. About 1.5 core-hours, and a download of 380 MB.
reuse_published: true
groups:
  - {corpus: grid, recipes: [w2v2_finetune], variants: [reported], seeds: &three [0, 1, 2]}
  - {corpus: grid, recipes: [w2v2_finetune], variants: [fixed], precisions: [bf16, fp16], seeds: *three}
  - {corpus: grid, recipes: [w2v2_finetune], variants: [fused, fp32_scores, lower_lr, clip], precisions: [fp16]}

  # A key bias has no true gradient, so whatever moves it is round-off.
  - &drift
    corpus: grid
    recipes: [w2v2_conformer]
    size: tiny_log_mel
    variants: [reported]
    seeds: *three
    set: &brief
      {updates: 250, half: autocast, pretraining: null, batches.seconds: 6, schedule.decay: none, decoding.beam: 1,
       decoding.utterances: 10, drift: {key_bias_drift: "*.key.bias", query_bias_drift: "*.query.bias"}}
  - {<<: *drift, set: {<<: *brief, optimiser.epsilon: 1.0e-4}}
