title: MIR-GAN
about: Audio-visual recogniser with a modality-invariant generator, a discriminator and two-phase updates
healthy_loss: {training: 0.097}

settings:
  system: mirgan
  half: whole-model
  scaler: {initial: 128, window: 4096}
  model:
    attention: {scale: first, fp32_from: softmax, mask: minus_inf}
    adversary: {loss_from: probabilities}
  optimiser: {kind: adam, epsilon: 1.0e-8}
  batches: {babble: 0.25, babble_db: [0, 0]}
  decoding: {babble_db: [-5]}

sizes:
  tiny:
    model:
      {width: 96, heads: 4, decoder_heads: 4, inner: 384, two_stream_layers: 1, generator_layers: 1, encoder_layers: 2,
       decoder_layers: 2, position_kernel: 16, position_groups: 8, ctc_weight: 0.5, front_end_gradient: 1}
    model.adversary.widths: [24, 6]
    model.lips:
      {crop: [56, 72], shrink: 2, shift: 3, mask_frames: 0, stem_kernel: [3, 5], channels: [16, 32, 64], blocks: 1}
    updates: 1600
    optimiser.learning_rate: 2.0e-3
    schedule: {warmup: 0.1, hold: 0.4, decay: exponential, final: 0.05}
    batches: {seconds: 24, joined: 0.8}
  quick:
    model:
      {width: 64, heads: 2, decoder_heads: 2, inner: 128, two_stream_layers: 1, generator_layers: 1, encoder_layers: 1,
       decoder_layers: 1, position_kernel: 16, position_groups: 4, ctc_weight: 0.5, front_end_gradient: 1, dropout: 0}
    model.adversary.widths: [16, 4]
    model.lips: {crop: [48, 72], shrink: 4, shift: 2, mask_frames: 0, stem_kernel: [3, 3], channels: [16, 32], blocks: 1}
    updates: 250
    optimiser.learning_rate: 3.0e-3
    schedule: {warmup: 0.1, hold: 0.4, decay: linear}
    batches: {seconds: 6, babble: 0}
    decoding: {babble_db: []}
  main:
    model:
      {width: 64, heads: 2, decoder_heads: 2, inner: 128, two_stream_layers: 1, generator_layers: 1, encoder_layers: 1,
       decoder_layers: 1, position_kernel: 16, position_groups: 4, ctc_weight: 0.5, front_end_gradient: 1, dropout: 0}
    model.adversary.widths: [16, 4]
    model.lips: {crop: [48, 72], shrink: 4, shift: 2, mask_frames: 0, stem_kernel: [3, 3], channels: [16, 32], blocks: 1}
    updates: 1000
    optimiser.learning_rate: 3.0e-3
    schedule: {warmup: 0.6, decay: linear}
    batches: {seconds: 12, joined: 0.3, babble: 0}
    decoding: {babble_db: [], validation_utterances: 30}
  gpu_day:
    model:
      {width: 192, heads: 4, decoder_heads: 4, inner: 768, two_stream_layers: 1, generator_layers: 1, encoder_layers: 3,
       decoder_layers: 2, position_kernel: 32, position_groups: 8, ctc_weight: 0.5, front_end_gradient: 1}
    model.adversary.widths: [48, 12]
    model.lips: {crop: [64, 80], shrink: 2, stem_kernel: [3, 5], channels: [32, 64, 128], blocks: 1, mask_frames: 0}
    updates: 14000
    optimiser.learning_rate: 1.5e-3
    schedule: {warmup: 0.3, decay: linear}
    batches: {seconds: 120, longest_clip: 17}
    held_out_every: 1000
    decoding: {babble_db: [], utterances: 500, validation_utterances: 200}
  paper:
    model:
      {width: 1024, heads: 16, decoder_heads: 8, inner: 4096, two_stream_layers: 3, generator_layers: 3,
       encoder_layers: 12, decoder_layers: 9, layer_drop: 0.05}
    units: {kind: unigram, size: 1000}
    updates: 60000
    optimiser.learning_rate: 1.0e-3
    schedule: {warmup: 0.3333, decay: exponential, final: 0.05}
    batches: {seconds: 80, accumulate: 4, longest_clip: 20}
    decoding.beam: 50

variants:
  reported:
    about: As published. The losses are logarithms of a sigmoid, and frames where they are infinite are dropped.
  fixed:
    title: the loss from logits
    about: Compute the losses from the logits with softplus, in fp32, and drop nothing.
    changes: nothing
    set: {model.adversary.loss_from: logits}
  autocast:
    title: autocast
    about: A control. Autocast in place of whole-model half; the sigmoid stays in half.
    changes: nothing
    set: {half: autocast}
  clip:
    title: gradient clipping
    about: Clip the gradient norm at 10, which upstream does not. At our small sizes that lets the logits grow.
    changes: training
    set: {optimiser.clip: 10}
  lower_lr:
    title: a lower rate
    about: A tenth of the rate, as the reporter tried.
    changes: training
    set: {optimiser.rate_factor: 0.1}
  frozen_discriminator:
    title: a frozen discriminator
    about: Really freeze the discriminator in the second phase, as upstream meant to.
    changes: training
    set: {model.adversary.frozen_in_second_phase: true}
  frozen_encoder:
    title: a frozen encoder
    about: Train only the decoder and the discriminator for 80% of the updates, as upstream does.
    changes: training
    set: {model.frozen_encoder: 0.8}
  clamp:
    title: a clamped probability
    about: Keep the probability within 1e-7 of 0 and 1, which half precision cannot tell from 1.
    changes: model
    set: {model.adversary.clamp: 1.0e-7}
  bounded_game:
    title: a bounded game
    about: The fix, and the first phase no longer rewards large logits on the invariant stream.
    changes: model
    set: {model.adversary.loss_from: logits, model.adversary.rewards_certainty: false}
