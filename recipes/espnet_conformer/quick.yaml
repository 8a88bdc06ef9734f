# The model part of an ESPnet2 ASR training config.
frontend: default
frontend_conf: {n_fft: 512, win_length: 400, hop_length: 160, n_mels: 40}
normalize: global_mvn
encoder: conformer
encoder_conf:
  input_layer: conv2d
  output_size: 48
  attention_heads: 4
  linear_units: 128
  num_blocks: 2
  dropout_rate: 0
  positional_dropout_rate: 0
  macaron_style: true
  rel_pos_type: latest
  pos_enc_layer_type: rel_pos
  selfattention_layer_type: rel_selfattn
  use_cnn_module: true
  cnn_module_kernel: 15
decoder: transformer
decoder_conf: {attention_heads: 4, linear_units: 128, num_blocks: 1, dropout_rate: 0, positional_dropout_rate: 0}
model_conf: {ctc_weight: 0.7, lsm_weight: 0.1}
