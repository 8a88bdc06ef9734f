title: Speech2C
about: HuBERT-style encoder and a decoder, pre-trained on k-means codes; then joint CTC and attention
healthy_loss: {training: 0.149}

settings:
  system: speech2c
  half: whole-model
  scaler: {initial: 128, window: 512}
  model:
    attention: {scale: first, fp32_from: softmax, mask: minus_inf}
  labels: {kind: mfcc}
  pretraining:
    optimiser: {kind: adamw, learning_rate: 5.0e-4, epsilon: 1.0e-6, weight_decay: 0.01, clip: 10}
    schedule: {warmup: 0.08, decay: linear}
  optimiser: {kind: adam, epsilon: 1.0e-8}
  schedule: {warmup: 0.1, hold: 0.4, decay: exponential, final: 0.05}

sizes:
  tiny: &tiny
    model:
      {width: 128, heads: 2, inner: 384, encoder_layers: 4, decoder_layers: 2, encoder_reach: 32, final_width: 64,
       position_kernel: 32, position_groups: 8}
    model.front_end: {input: waveform, channels: [32, 32, 64, 64, 64, 64, 64], finetuning_gradient: 1}
    model.masks: {span: 5, pretraining: 0.16, finetuning: 0.02, channels: 0.01, channel_span: 8}
    labels: {clusters: 100, layer: 2}
    updates: 2000
    pretraining: {share: 0.15, batches: {seconds: 16, crop: 2}}
    optimiser.learning_rate: 1.5e-3
    batches: {seconds: 24, joined: 0.8}
  tiny_log_mel:
    <<: *tiny
    model.front_end: {input: log_mel, channels: [128, 64], kernels: [4, 1], strides: [2, 1], finetuning_gradient: 1}
  tiny_waveform: *tiny
  quick:
    model:
      {width: 64, heads: 2, inner: 128, encoder_layers: 2, decoder_layers: 1, encoder_reach: 16, final_width: 32,
       position_kernel: 16, position_groups: 4, dropout: 0}
    model.front_end: {input: log_mel, channels: [64, 64], kernels: [4, 2], strides: [2, 2], finetuning_gradient: 1}
    model.masks: {span: 2, pretraining: 0.25, finetuning: 0, channels: 0}
    labels: {clusters: 30, layer: 1}
    updates: 600
    pretraining: {share: 0.1, batches: {seconds: 6}}
    optimiser: {learning_rate: 3.0e-3, clip: 10}
    schedule: {warmup: 0.1, hold: 0.4, decay: linear}
    batches: {seconds: 6}
  main: &main
    model:
      {width: 64, heads: 2, inner: 128, encoder_layers: 2, decoder_layers: 1, encoder_reach: 16, final_width: 32,
       position_kernel: 16, position_groups: 4, dropout: 0}
    model.front_end: {input: log_mel, channels: [64, 64], kernels: [4, 2], strides: [2, 2], finetuning_gradient: 1}
    model.masks: {span: 2, finetuning: 0, channels: 0}
    labels: null
    updates: 2000
    pretraining: null
    optimiser.learning_rate: 3.0e-3
    schedule: {warmup: 0.6, hold: 0, decay: linear, final: 0}
    batches: {seconds: 12, joined: 0.1}
    decoding: {decoder_alone: true, validation_utterances: 30}
  pretraining:
    <<: *main
    model.masks: {span: 2, pretraining: 0.25, finetuning: 0, channels: 0}
    labels: {clusters: 100, layer: 1}
    updates: 5000  # 3,000, and then the nominal run
    pretraining: {share: 0.6, batches: {seconds: 12, crop: 2}, optimiser: {learning_rate: 0.004}}  # as its sweep chose
  gpu_day:
    model: {width: 256, heads: 4, inner: 1024, encoder_layers: 6, decoder_layers: 2, position_kernel: 32}
    model.front_end: {input: log_mel, channels: [256, 256], kernels: [4, 2], strides: [2, 2], finetuning_gradient: 1}
    model.masks: {span: 5, finetuning: 0.01, channels: 0}
    labels: null
    pretraining: null
    updates: 14000
    optimiser.learning_rate: 1.5e-3
    schedule: {warmup: 0.6, hold: 0, decay: linear, final: 0}
    batches: {seconds: 240, longest_clip: 17}
    held_out_every: 1000
    decoding: {utterances: 500, validation_utterances: 50}
  paper:
    model:
      {width: 768, heads: 12, inner: 3072, encoder_layers: 12, decoder_layers: 6, layer_drop: 0.05,
       frozen_encoder: 0.3125, masks: {pretraining: 0.08}}
    labels: {clusters: 500, layer: 6}
    updates: 480000
    pretraining: {share: 0.833333, batches: {seconds: 62.5, accumulate: 4, crop: 15.6}}  # the reporter's batch
    optimiser.learning_rate: 4.0e-5
    batches: {seconds: 200}
    decoding.beam: 10

variants:
  reported:
    about: As the reporter ran it, with MFCC codes and an eleventh of the recipe's batch.
  fixed:
    title: scores in fp32, a logit clip and gradient clipping
    about: All of `fp32_scores`, `logit_clip` and `clip_asr`. With the scores held, the post-norm stack can still collapse.
    changes: training
    set: {model.attention.fp32_from: products, logit_clip: 100, optimiser.clip: 1}
  fp32_scores:
    title: scores in fp32
    about: Compute the score products, their sum and the softmax in fp32, in all three attentions.
    changes: nothing
    set: {model.attention.fp32_from: products}
  wavlm:
    title: WavLM's scaling
    about: Divide the query by 32 more, and subtract each row's maximum, as WavLM does. It gains 5 bits.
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
  large_batch:
    title: a larger batch in pre-training
    about: Pre-train on eleven times the batch, as an author advised.
    changes: training
    set: {pretraining.batches.enlarge: 11}
  better_labels:
    title: better labels
    about: Take the codes from a trained encoder's middle layer, as the reporter suspected was needed.
    changes: training
    set: {labels.kind: layer, labels.teacher: {recipe: speech2c, variant: fixed}}
  lower_lr:
    title: a lower rate in pre-training
    about: Divide the pre-training rate by √11.2, to suit the smaller batch.
    changes: training
    set: {pretraining.optimiser.rate_factor: 0.2988}
  pre_norm:
    title: pre-norm
    about: Put each norm before its branch.
    changes: model
    set: {model.pre_norm: true}
  clip:
    title: clipping in pre-training
    about: A control. Clip the gradient norm at 1, not 10.
    changes: training
    set: {pretraining.optimiser.clip: 1}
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
  finite_mask:
    title: a finite mask on the logits
    about: A control. -10,000 in place of the deliberate -inf that the hooks blamed.
    changes: nothing
    set: {model.masks.duplicate_logit: -10000}
  no_pretraining:
    title: no pre-training
    about: Scores in fp32, with every update spent on recognition. It shows what pre-training is worth.
    changes: training
    set:
      {model.attention.fp32_from: products, pretraining: null, model.front_end.finetuning_gradient: 1,
       model.frozen_encoder: 0}
