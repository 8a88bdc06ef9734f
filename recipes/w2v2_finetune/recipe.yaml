title: wav2vec2-base-960h, fine-tuned
about: A published wav2vec 2.0 checkpoint, fine-tuned with CTC at the usual rate

settings:
  system: finetune
  half: autocast
  scaler: {initial: 65536, window: 2000}
  model: {checkpoint: facebook/wav2vec2-base-960h, attention: eager}
  optimiser: {kind: adamw, learning_rate: 1.0e-4, betas: [0.9, 0.999], clip: 1}
  decoding: {beam: 1}

sizes:
  tiny:  # the model is whole; only the budget is tiny
    updates: 40
    schedule: {warmup: 0.15, decay: linear}
    batches: {seconds: 6}
    held_out_every: 10
    decoding.validation_utterances: 10
  main:
    model: {fresh_head: 100, faster_kernels: true}
    updates: 24
    schedule: {warmup: 0.15, decay: linear}
    batches: {seconds: 12, longest_clip: 12}
    held_out_every: 24
    decoding.validation_utterances: 4
  paper:
    model.dropout: true
    updates: 20000
    schedule: {warmup: 0.1, decay: linear}
    batches: {seconds: 100, accumulate: 2}
    held_out_every: 1000

variants:
  reported:
    about: As published, with eager attention, which scales the scores after their product.
  fixed:
    title: no key bias
    about: Drop the key biases, which the output does not depend on.
    changes: nothing
    set: {model.key_bias: false}
  fused:
    title: fused attention
    about: Fused attention, the default of recent transformers, which never holds the scores in half.
    changes: nothing
    set: {model.attention: fused}
  fp32_scores:
    title: scores in fp32
    about: Compute the scores, the softmax and the mix of values in fp32.
    changes: nothing
    set: {model.attention: fp32_scores}
  lower_lr:
    title: a lower rate
    about: A tenth of the rate.
    changes: training
    set: {optimiser.rate_factor: 0.1}
  clip:
    title: gradient clipping
    about: Clip the gradient norm at 0.1, not 1.
    changes: training
    set: {optimiser.clip: 0.1}
  stochastic_rounding:
    title: stochastic rounding
    about: For bf16-true. Round each new weight up or down at random, with torchao's Adam.
    changes: nothing
    set: {rounding: stochastic}
  kahan:
    title: Kahan summation
    about: For bf16-true. Add what rounding took from one step to the next, with optimi's Adam.
    changes: nothing
    set: {rounding: kahan}
  master_weights:
    title: master weights
    about: For bf16-true. Step an fp32 copy of the weights, with fp32 moments.
    changes: nothing
    set: {rounding: master}
