about: Runs on GRID that learn and then fail as their rate rises, each forked with its controls and remedies.
reuse_published: true
groups:
  # On log-mel frames, as the waveform front end overflows first. In pre-training these sizes collapse before they fail.
  - &ramp
    corpus: grid
    recipes: [w2v2_conformer]
    size: tiny_log_mel
    variants: [reported]
    precisions: [fp16]
    stress: [20]
    seeds: [0, 1, 2]
    set: &recognition
      {updates: 3000, ramp.window: 100, pretraining: null, batches.seconds: 12, batches.joined: 0.2, decoding.beam: 1,
       decoding.utterances: 20}
    forks:
      - variants: [fixed, scale_first, no_key_bias, centred_keys, fp32_softmax, clip_asr, large_batch_asr, lower_lr_asr]
      - precisions: [bf16]
  - <<: *ramp
    recipes: [speech2c]
    size: quick
    stress: [15]
    forks:
      - variants: [fixed, wavlm, no_key_bias, centred_keys, clip_asr, large_batch_asr, lower_lr_asr]
      - precisions: [bf16]
