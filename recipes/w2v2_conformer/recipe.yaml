title: wav2vec 2.0 Conformer
about: wav2vec 2.0 with a Conformer encoder; contrastive pre-training, then CTC
healthy_loss: {training: 0.084}

settings:
  system: w2v2_conformer
  half: whole-model
  scaler: {initial: 128, window: 256}
  model:
    attention: {scale: last, mask: minus_inf}
  pretraining:
    optimiser: {kind: adamw, learning_rate: 5.0e-4, epsilon: 1.0e-6, weight_decay: 0.01}
    schedule: {warmup: 0.08, decay: linear}
  optimiser: {kind: adam, epsilon: 1.0e-8}
  schedule: {warmup: 0.1, hold: 0.4, decay: exponential, final: 0.05}

sizes:
  tiny: &tiny
    model:
      {width: 128, heads: 2, inner: 256, blocks: 3, kernel: 15, codes: 32, final_width: 64, distractors: 20,
       final_temperature: 0.5}
    model.front_end: {input: waveform, channels: [32, 32, 64, 64, 64, 64, 64], finetuning_gradient: 1}
    model.masks: {span: 5, pretraining: 0.13, finetuning: 0.02, channels: 0.01, channel_span: 8}
    updates: 2000
    pretraining: {share: 0.15, batches: {seconds: 16, crop: 2}}
    optimiser.learning_rate: 2.0e-3
    batches: {seconds: 24, joined: 0.8}
  tiny_log_mel:
    <<: *tiny
    model.front_end: {input: log_mel, channels: [128, 64], kernels: [4, 1], strides: [2, 1], finetuning_gradient: 1}
  tiny_waveform: *tiny
  quick:
    model:
      {width: 64, heads: 2, inner: 128, blocks: 2, kernel: 15, codes: 16, final_width: 32, distractors: 10, dropout: 0}
    model.front_end: {input: log_mel, channels: [64, 64], kernels: [4, 2], strides: [2, 2], finetuning_gradient: 1}
    model.masks: {span: 2, pretraining: 0.25, finetuning: 0, channels: 0}
    updates: 500
    pretraining: {share: 0.1, batches: {seconds: 6}}
    optimiser: {learning_rate: 2.0e-3, clip: 10}
    schedule: {warmup: 0.1, hold: 0.4, decay: linear}
    batches: {seconds: 6}
  main: &main
    model:
      {width: 128, heads: 2, inner: 128, blocks: 2, kernel: 15, codes: 16, final_width: 32, distractors: 10, dropout: 0}
    model.front_end: {input: log_mel, channels: [64, 64], kernels: [4, 2], strides: [2, 2], finetuning_gradient: 1}
    model.masks: {span: 2, finetuning: 0, channels: 0}
    updates: 1500
    pretraining: null
    optimiser.learning_rate: 2.0e-3
    schedule: {warmup: 0.6, hold: 0, decay: linear, final: 0}
    batches: {seconds: 12, joined: 0.2}
    decoding.beam: 1
  pretraining:
    <<: *main
    model.masks: {span: 2, pretraining: 0.25, finetuning: 0, channels: 0}
    updates: 4500  # 3,000, and then the nominal run
    pretraining: {share: 0.6667, batches: {seconds: 12, crop: 2}, optimiser: {learning_rate: 0.011}}  # as its sweep chose
  gpu_day:
    model: {width: 256, heads: 4, inner: 512, blocks: 6, kernel: 15}
    model.front_end: {input: log_mel, channels: [256, 256], kernels: [4, 2], strides: [2, 2], finetuning_gradient: 1}
    model.masks: {span: 5, finetuning: 0.01, channels: 0}
    pretraining: null
    updates: 14000
    optimiser.learning_rate: 1.5e-3
    schedule: {warmup: 0.6, hold: 0, decay: linear, final: 0}
    batches: {seconds: 240, longest_clip: 17}
    held_out_every: 1000
    decoding: {beam: 1, validation_utterances: 200}
  paper:
    model: {width: 768, heads: 12, inner: 3072, blocks: 12, layer_drop: 0.05}
    updates: 480000
    pretraining: {share: 0.833333, batches: {seconds: 87.5, accumulate: 64, crop: 15.6}}
    optimiser.learning_rate: 3.0e-5
    batches: {seconds: 200, accumulate: 8}

variants:
  reported:
    about: As published. The half scores are divided by 8 only after the products and their sum.
  fixed:
    title: scores and batch norm in fp32
    about: Both `fp32_scores` and `fp32_batch_norm`, as either value can overflow first.
    changes: nothing
    set: {model.attention.fp32_from: products, fp32_batch_norm: true}
  fp32_batch_norm:
    title: batch norm in fp32
    about: Keep the batch norms in fp32, so that their running variance cannot overflow.
    changes: nothing
    set: {fp32_batch_norm: true}
  fp32_scores:
    title: scores in fp32
    about: Compute the products, their sum and the softmax in fp32.
    changes: nothing
    set: {model.attention.fp32_from: products}
  scale_first:
    title: scaling the query first
    about: Divide the query before the products, which is free and gains 3 bits.
    changes: nothing
    set: {model.attention.scale: first}
  wavlm:
    title: WavLM's scaling
    about: Divide the query by 32 more, and subtract each row's maximum, as WavLM does. It gains 8 bits.
    changes: nothing
    set: {model.attention.scale: wavlm}
  no_key_bias:
    title: no key bias
    about: Drop the keys' bias, which shifts all of a row's scores alike.
    changes: nothing
    set: {model.attention.keys: no_bias}
  centred_keys:
    title: centred keys
    about: Subtract the keys' mean over time, which does the same to all that they share.
    changes: nothing
    set: {model.attention.keys: centred}
  logit_clip:
    title: logit clip
    about: After each update, scale back the query and key weights of a head whose largest logit passed 100 (QK-clip).
    changes: training
    set: {logit_clip: 100}
  score_penalty:
    title: score penalty
    about: A small loss on the part of each logit beyond 25, as in icefall's Zipformer.
    changes: training
    set: {score_penalty: 1.0e-4}
  soft_cap:
    title: soft cap
    about: Each logit becomes 50 tanh(logit / 50), as in Gemma 2.
    changes: model
    set: {model.attention.soft_cap: 50}
  independent_decay:
    title: independent weight decay
    about: Every weight loses 1e-4 of itself in each update, whatever the rate.
    changes: training
    set: {independent_decay: 1.0e-4}
  qk_norm:
    title: query-key norm
    about: Give each query and key the length √depth, times a learned gain.
    changes: model
    set: {model.attention.query_key_norm: true}
  watch_mend:
    title: nanbench watch --mend
    about: As reported, under `nanbench watch --mend`, which is told nothing of the model.
    changes: training
    set: {watch_mend: true}
  lower_lr:
    title: a lower rate in pre-training
    about: Pre-train at a third of the rate, as the error message advises.
    changes: training
    set: {pretraining.optimiser.rate_factor: 0.3333}
  clip:
    title: clipping in pre-training
    about: Clip the gradient norm at 1 in pre-training, as the error message advises.
    changes: training
    set: {pretraining.optimiser.clip: 1}
  large_batch:
    title: a larger batch in pre-training
    about: Pre-train on four times the batch, as the error message advises.
    changes: training
    set: {pretraining.batches.enlarge: 4}
  lower_lr_asr:
    title: a lower rate
    about: A third of the rate, in training for recognition.
    changes: training
    set: {optimiser.rate_factor: 0.3333}
  clip_asr:
    title: gradient clipping
    about: Clip the gradient norm at 1, in training for recognition.
    changes: training
    set: {optimiser.clip: 1}
  large_batch_asr:
    title: a larger batch
    about: Twice the batch, in training for recognition.
    changes: training
    set: {batches.enlarge: 2}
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
  fp32_softmax:
    title: only the softmax in fp32
    about: A control. Only the softmax is in fp32, after the scores have been rounded.
    changes: nothing
    set: {model.attention.fp32_from: softmax}
  autocast:
    title: autocast
    about: A control. Autocast in place of whole-model half; the products stay in half.
    changes: nothing
    set: {half: autocast}
  finite_mask:
    title: a finite mask on the logits
    about: A control. -10,000 in place of the deliberate -inf that the hooks blamed.
    changes: nothing
    set: {model.masks.duplicate_logit: -10000}
  rope:
    title: rotary positions
    about: Rotary positions, upstream's other option.
    changes: model
    set: {model.positions: rotary}
  no_pretraining:
    title: no pre-training
    about: Scores in fp32, with every update spent on CTC. It shows what pre-training is worth.
    changes: training
    set: {model.attention.fp32_from: products, pretraining: null, model.front_end.finetuning_gradient: 1}
