# The model part of an ESPnet2 ASR training config.
frontend: default
frontend_conf: {n_fft: 512, win_length: 400, hop_length: 160}
normalize: global_mvn
specaug: specaug
specaug_conf:
  apply_time_warp: false
  freq_mask_width_range: [0, 27]
  num_freq_mask: 2
  time_mask_width_ratio_range: [0.0, 0.05]
  num_time_mask: 2
encoder: conformer
encoder_conf:
  input_layer: conv2d
  output_size: 192
  attention_heads: 4
  linear_units: 768
  num_blocks: 6
  macaron_style: true
  rel_pos_type: latest
  pos_enc_layer_type: rel_pos
  selfattention_layer_type: rel_selfattn
  use_cnn_module: true
  cnn_module_kernel: 15
decoder: transformer
decoder_conf: {attention_heads: 4, linear_units: 768, num_blocks: 2}
model_conf: {ctc_weight: 0.7, lsm_weight: 0.1}
