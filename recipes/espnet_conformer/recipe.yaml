title: ESPnet's Conformer
about: ESPnet's own Conformer and Transformer decoder, as the healthy reference
healthy_loss: {training: 0.039}

settings:
  system: espnet
  half: autocast
  model.faster_kernels: true
  scaler: {initial: 65536, window: 2000}
  optimiser: {kind: adam, betas: [0.9, 0.999], weight_decay: 1.0e-6, clip: 5}
  # The search lets CTC score only the decoder's best 1.5 × beam symbols, so a narrow beam loses rare letters.
  decoding: {ctc_weight: 0.3, beam: 20}

sizes:
  tiny:
    model.config: tiny.yaml
    updates: 1900
    decoding.ctc_weight: 0.7  # as in training; so small a decoder lags behind CTC
    optimiser.learning_rate: 3.0e-3
    schedule: {warmup: 0.1, decay: linear}
    batches: {seconds: 24, joined: 0.8}
  quick:
    model.config: quick.yaml
    updates: 200
    decoding: {ctc_weight: 0.7, beam: 4, utterances: 12}
    optimiser.learning_rate: 5.0e-3
    schedule: {warmup: 0.1, hold: 0.4, decay: linear}
    batches: {seconds: 6}
  main:
    model.config: quick.yaml
    updates: 1200
    optimiser.learning_rate: 3.0e-3
    schedule: {warmup: 0.6, decay: linear}
    batches: {seconds: 12, joined: 0.3}
    decoding: {ctc_weight: 0.7, beam: 4, validation_utterances: 30}
  gpu_day:
    model.config: gpu_day.yaml
    updates: 14000
    optimiser.learning_rate: 2.0e-3
    schedule: {warmup: 0.3, decay: linear}
    batches: {seconds: 240, longest_clip: 17}
    held_out_every: 1000
    decoding: {ctc_weight: 0.7, beam: 4, utterances: 500, validation_utterances: 50}
  paper:
    model.config: paper.yaml
    units: {kind: unigram, size: 5000}
    updates: 190000
    optimiser.learning_rate: 2.5e-3
    schedule: {warmup: 0.2667, decay: inverse_sqrt}
    batches: {seconds: 150, accumulate: 8}

variants:
  reported:
    about: ESPnet's model, with cheaper kernels for the same function. No fault was reported.
  fixed:
    about: The same, as there is nothing to fix. It keeps the tables' rows alike.
    changes: nothing
