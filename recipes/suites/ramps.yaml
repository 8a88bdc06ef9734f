about: Runs on GRID that learn and then fail as their rate rises, each forked with its controls and remedies.
groups:
  # On log-mel frames, as the waveform front end overflows first. In pre-training these sizes collapse before they fail.
  - &ramp
    corpus: grid
    recipes: [w2v2_conformer]
    size: tiny_log_mel
    variants: [reported]
    precisions: [fp16]
    stress: [20]
    seeds: [0, 1, 2, 3, 4, 5]
    set:
      <<: &brief {updates: 3000, ramp.window: 100, decoding.beam: 1, decoding.utterances: 20}
      pretraining: null
      batches.seconds: 12
      batches.joined: 0.2
    forks:
      - variants: [fixed, scale_first, no_key_bias, centred_keys, fp32_softmax, clip_asr, large_batch_asr, lower_lr_asr]
      - precisions: [bf16]
  - &speech2c
    <<: *ramp
    recipes: [speech2c]
    size: quick
    stress: [15]
    seeds: [0, 1, 2, 3, 4, 5, 6, 7]
    forks:
      - &remedies {variants: [fixed, wavlm, no_key_bias, centred_keys, clip_asr, large_batch_asr, lower_lr_asr]}
      - precisions: [bf16]
  # In fp32, centring the keys changes only the round-off. So this twin of the control shows what chance does to a verdict.
  - <<: *speech2c
    seeds: [8, 9, 10, 11, 12, 13]
    forks: [*remedies, {precisions: [bf16]}, {variants: [centred_keys], precisions: [fp32]}]
  - {<<: *speech2c, variants: [qk_norm], seeds: [0, 1, 2], forks: []}
  - {<<: *speech2c, precisions: [bf16, fp32], seeds: [0, 1, 2], forks: []}
  # At the size's own rate, which is twice this, it fails before it has learned.
  - <<: *ramp
    recipes: [mirgan]
    size: quick
    seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]  # as many fail too early to count
    set: {<<: *brief, updates: 2000, ramp.hold: 0.4, optimiser.learning_rate: 1.5e-3, batches.seconds: 9, batches.joined: 0.2}
    forks:
      - variants: [fixed, autocast, lower_lr, frozen_discriminator]
      - {variants: [reported, fixed], precisions: [bf16, fp32]}
  - <<: *ramp
    recipes: [voicebox]
    size: quick
    stress: [8, 20]
    seeds: [0]
    set: {<<: *brief, batches.seconds: 6, labels.teacher.updates: 1200}
    forks:
      - variants: [fp32_branches, fp32_scores, lower_lr, clip, zero_nonfinite]
      - precisions: [bf16]
  - <<: *ramp
    recipes: [espnet_conformer]
    size: quick
    stress: [10, 30]
    seeds: [0]
    set: {<<: *brief, updates: 2000, batches.seconds: 9, batches.joined: 0.2}
    forks: [{precisions: [bf16]}]
