title: AVEC, lips
about: Efficient Conformer on lips, with intermediate CTC
healthy_loss: {training: 0.126}

settings:
  system: avec
  half: autocast
  scaler: {initial: 65536, window: 2000}
  model:
    attention: {mask: add_in_place}
  optimiser: {kind: adam, betas: [0.9, 0.98], epsilon: 1.0e-9, weight_decay: 1.0e-6}

sizes:
  tiny:
    model:
      lips: {crop: [56, 72], shrink: 2, shift: 3, mask_frames: 4, stem_kernel: [3, 5], channels: [16, 32, 64], blocks: 1}
      video: {widths: [80, 96], blocks: [2, 2], strides: [1], intermediate: [2]}
    updates: 2400
    optimiser: {learning_rate: 3.0e-3, clip: 100}
    schedule: {warmup: 0.1, decay: linear}
    batches: {seconds: 24, joined: 0.75}
  quick:
    model:
      dropout: 0
      lips: {crop: [48, 72], shrink: 4, shift: 2, mask_frames: 0, stem_kernel: [3, 3], channels: [16, 32], blocks: 1}
      video: {widths: [64], blocks: [2], intermediate: [1]}
    updates: 500
    optimiser: {learning_rate: 5.0e-3, clip: 10}
    schedule: {warmup: 0.1, hold: 0.4, decay: linear}
    batches: {seconds: 6}
  main:
    model:
      lips: {crop: [48, 64], shrink: 2, shift: 2, mask_frames: 0, stem_kernel: [3, 3], channels: [8, 16, 32], blocks: 1}
      video: {widths: [64], blocks: [2], intermediate: [1]}
    updates: 2200
    optimiser: {learning_rate: 5.0e-3, clip: 100}
    schedule: {warmup: 0.1, decay: linear}
    batches: {seconds: 12, joined: 0.7}
    decoding: {beam: 1}
  gpu_day:
    model:
      lips: {crop: [64, 80], shrink: 2, stem_kernel: [3, 5], channels: [32, 64, 128], blocks: 1}
      video: {widths: [192], blocks: [6], intermediate: [3]}
    updates: 14000
    optimiser.learning_rate: 2.0e-3
    schedule: {warmup: 0.1, decay: linear}
    batches: {seconds: 120, longest_clip: 17}
    held_out_every: 1000
    decoding: {beam: 1, validation_utterances: 200}
  paper:
    model:
      video: {widths: [256, 360], blocks: [6, 6], strides: [2], intermediate: [3, 6, 9]}
    units: {kind: bpe, size: 256}
    updates: 100000  # 100 epochs of LRS2 and LRS3, at about 1,000 updates each
    optimiser.learning_rate: 1.05e-3
    schedule: {warmup: 0.1, decay: inverse_sqrt}  # 10,000 updates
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
  adamw:
    title: AdamW
    about: Use AdamW, as was advised in the report.
    changes: training
    set: {optimiser.kind: adamw, optimiser.weight_decay: 0.01}
