title: AVEC, sound and lips
about: Efficient Conformer on sound and lips, fused frame by frame
healthy_loss: {training: 0.02}

settings:
  system: avec
  half: autocast
  scaler: {initial: 65536, window: 2000}
  model:
    attention: {mask: add_in_place}
  optimiser: {kind: adam, betas: [0.9, 0.98], epsilon: 1.0e-9, weight_decay: 1.0e-6}
  decoding: {babble_db: [5, 0, -5]}

sizes:
  tiny:
    model:
      sound_channels: 16
      spec_augment: {band_width: 8, time_masks: 2}
      lips: {crop: [56, 72], shrink: 2, shift: 3, mask_frames: 4, stem_kernel: [3, 5], channels: [16, 32, 64], blocks: 1}
      sound: {widths: [64, 80, 96], blocks: [1, 1, 1], strides: [2, 1], intermediate: [2]}
      video: {widths: [80, 96], blocks: [1, 1], strides: [1], intermediate: [1]}
      joint: {widths: [96], blocks: [1]}
    updates: 2800
    optimiser.learning_rate: 3.0e-3
    schedule: {warmup: 0.1, decay: linear}
    batches: {seconds: 24, joined: 0.8, babble: 0.25}
  quick:
    model:
      dropout: 0
      sound_channels: 8
      spec_augment: {band_masks: 0, time_masks: 0}
      lips: {crop: [48, 72], shrink: 4, shift: 2, mask_frames: 0, stem_kernel: [3, 3], channels: [16, 32], blocks: 1}
      sound: {widths: [48, 64], blocks: [1, 1], strides: [2], intermediate: [2]}
      video: {widths: [64], blocks: [1], intermediate: [1]}
      joint: {widths: [64], blocks: [1]}
    updates: 400
    optimiser: {learning_rate: 5.0e-3, clip: 10}
    schedule: {warmup: 0.1, hold: 0.4, decay: linear}
    batches: {seconds: 6}
    decoding: {babble_db: []}
  main:
    model:
      dropout: 0
      sound_channels: 8
      spec_augment: {band_width: 8, time_masks: 2}
      lips: {crop: [48, 72], shrink: 4, shift: 2, mask_frames: 0, stem_kernel: [3, 3], channels: [16, 32], blocks: 1}
      sound: {widths: [48, 64], blocks: [1, 1], strides: [2], intermediate: [2]}
      video: {widths: [64], blocks: [1], intermediate: [1]}
      joint: {widths: [64], blocks: [1]}
    updates: 800
    optimiser.learning_rate: 5.0e-3
    schedule: {warmup: 0.1, decay: linear}
    batches: {seconds: 12, joined: 0.6}
    decoding: {beam: 1, babble_db: []}
  gpu_day:
    model:
      sound_channels: 32
      lips: {crop: [64, 80], shrink: 2, stem_kernel: [3, 5], channels: [32, 64, 128], blocks: 1}
      sound: {widths: [144, 192], blocks: [2, 1], strides: [2], intermediate: [3]}
      video: {widths: [192], blocks: [2], intermediate: [2]}
      joint: {widths: [192], blocks: [2]}
    updates: 14000
    optimiser.learning_rate: 2.0e-3
    schedule: {warmup: 0.1, decay: linear}
    batches: {seconds: 120, longest_clip: 17}
    held_out_every: 1000
    decoding: {beam: 1, babble_db: [], validation_utterances: 200}
  paper:
    model:
      sound: {widths: [180, 256, 360], blocks: [5, 6, 1], strides: [2, 2], intermediate: [8, 11]}
      video: {widths: [256, 360], blocks: [6, 1], strides: [2], intermediate: [3, 6]}
      joint: {widths: [360], blocks: [5], intermediate: [2]}
    units: {kind: bpe, size: 256}
    updates: 70000  # 70 epochs of LRS2 and LRS3, at about 1,000 updates each
    optimiser.learning_rate: 1.05e-3
    schedule: {warmup: 0.1429, decay: inverse_sqrt}  # 10,000 updates
    batches: {seconds: 128, accumulate: 16, longest_clip: 16}
    decoding.beam: 16

variants:
  reported:
    about: As published. An fp32 mask of -1e9 is added in place to the half scores.
  fixed:
    title: the mask added out of place
    about: Add the mask out of place (`+` for `+=`), which promotes the scores to fp32.
    changes: nothing
    set: {model.attention.mask: add}
  fp32_scores:
    title: scores in fp32
    about: Cast the scores to fp32 before masking, as the maintainer advised.
    changes: nothing
    set: {model.attention.fp32_from: mask}
  finite_fill:
    title: the lowest finite mask
    about: Overwrite hidden scores with the dtype's lowest value. A wholly hidden row loses its gradient.
    changes: training
    set: {model.attention.mask: lowest}
  keys_only:
    title: masking only keys
    about: Hide only keys in patch attention, never a query's whole row.
    changes: model
    set: {model.hide_padded_queries: false}
  no_patches:
    title: no patch attention
    about: Use ordinary attention in the first stage.
    changes: model
    set: {model.patch: 1}
  adamw:
    title: AdamW
    about: Use AdamW, as was advised in the report.
    changes: training
    set: {optimiser.kind: adamw, optimiser.weight_decay: 0.01}
