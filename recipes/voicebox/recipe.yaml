title: Voicebox
about: Flow matching on masked mel frames, conditioned on aligned letters, and judged by a recogniser
healthy_loss: {training: 0.507}

settings:
  system: voicebox
  half: autocast
  scaler: {initial: 65536, window: 2000}
  model: {query_key_norm: true, score_factor: 10, skips: false, attention: {mask: lowest}}
  labels: {kind: alignment, teacher: {recipe: avec_ao, variant: fixed}}
  optimiser: {kind: adam, betas: [0.9, 0.99], clip: 0.5}
  schedule: {warmup: 0, decay: cosine}

sizes:
  tiny:
    model: {width: 128, layers: 4, heads: 2, inner: 341, label_width: 64}
    updates: 2000
    optimiser.learning_rate: 2.0e-3
    batches: {seconds: 12, joined: 0.8, joined_clips: 2}
  quick:
    model: {width: 128, layers: 2, heads: 2, inner: 128, label_width: 32, registers: 4}
    updates: 1400
    optimiser.learning_rate: 3.0e-3
    batches: {seconds: 4}
    decoding: {ode_steps: 2, utterances: 8, validation_utterances: 16}
  main:
    model: {width: 128, layers: 2, heads: 2, inner: 256, label_width: 64, registers: 4}
    labels.teacher.size: tiny
    updates: 2200
    optimiser.learning_rate: 6.0e-3
    schedule: {warmup: 0.3, decay: linear}
    batches: {seconds: 12, joined: 0.9, joined_clips: 1}
    decoding: {ode_steps: 3, guidance: 2, references: false, validation_utterances: 30}
  gpu_day:
    model: {width: 256, layers: 6, heads: 4, inner: 682}
    updates: 14000
    optimiser.learning_rate: 1.5e-3
    schedule: {warmup: 0.3, decay: linear}
    batches: {seconds: 60, crop: 6}
    held_out_every: 1000
    decoding: {ode_steps: 4, utterances: 500, validation_utterances: 50}
  paper:
    model: {width: 1024, layers: 24, heads: 16, inner: 2730}
    units: {kind: bpe, size: 256}  # the judge's
    updates: 500000
    optimiser.learning_rate: 3.0e-4
    batches: {seconds: 75, accumulate: 32, crop: 16}
    decoding.ode_steps: 16

variants:
  reported:
    about: The library's layers, in which a score is 640 times a cosine, and no skip is turned on.
  fixed:
    title: the usual score factor and fp32 branches
    about: Both `usual_factor` and `fp32_branches`.
    changes: model
    set: {model.score_factor: null, model.fp32_branches: true}
  usual_factor:
    title: the usual score factor
    about: Keep the query-key norm, but with the usual factor, so that a score is 8 times a cosine.
    changes: model
    set: {model.score_factor: null}
  skips:
    title: U-Net skips
    about: Turn on the skips of the paper, which the library leaves off.
    changes: model
    set: {model.skips: true}
  unconditional:
    title: no labels
    about: As `reported`, without labels, as the reporter trained it. It has no WER.
    changes: model
    set: {model.conditioned: false, labels: null}
  fp32_scores:
    title: scores in fp32
    about: Compute the score product and the softmax in fp32. Autocast has the norms in fp32 already.
    changes: nothing
    set: {model.attention.fp32_from: products}
  fp32_branches:
    title: branches in fp32
    about: Compute the GEGLU product, the feed-forward's output and any skips in fp32.
    changes: nothing
    set: {model.fp32_branches: true}
  fused:
    title: fused attention
    about: Fused attention, with torch choosing the kernel, so that it also runs in fp32.
    changes: nothing
    set: {model.attention.fused: true}
  no_qk_norm:
    title: no query-key norm
    about: No query-key norm, and the usual factor.
    changes: model
    set: {model.query_key_norm: false, model.score_factor: null}
  no_registers:
    title: no registers
    about: No register tokens.
    changes: model
    set: {model.registers: 0}
  shallow:
    title: two layers
    about: Two layers, as in the reporter's stable model.
    changes: model
    set: {model.layers: 2}
  lower_lr:
    title: a lower rate
    about: A third of the rate.
    changes: training
    set: {optimiser.rate_factor: 0.3333}
  accumulate:
    title: a larger batch
    about: Eight times the batch, by accumulation.
    changes: training
    set: {batches.enlarge: 8}
  clip:
    title: gradient clipping
    about: Clip the gradient norm at 0.2, not 0.5.
    changes: training
    set: {optimiser.clip: 0.2}
  short_sorted:
    title: short, sorted batches
    about: Cut clips to 500 frames, and take the batches longest first.
    changes: training
    set: {batches.crop: 5, batches.order: longest_first}
  warmup_cosine:
    title: a warm-up
    about: Warm up over a tenth of the updates, before the cosine decay.
    changes: training
    set: {schedule.warmup: 0.1}
  zero_nonfinite:
    title: zeroed gradients
    about: Put zeros in place of non-finite gradients. The loss scaler then never sees one.
    changes: training
    set: {optimiser.nonfinite_gradients: zero}
  rollback:
    title: rolling back
    about: On divergence, go back to the last good state with a new data order, up to three times.
    changes: training
    set: {rollbacks: 3}
  large_eps:
    title: a larger epsilon
    about: A control. 1e-6 under the norms, in place of 1e-12.
    changes: nothing
    set: {model.norm_epsilon: 1.0e-6}
