about: The published sizes on LibriSpeech 960 h and LRS, for a GPU cluster. Untried beyond its dry run.
size: paper
resources: {gpus: 1, memory_gb: 64, hours: 48}  # more GPUs share the same batch
corpora:
  librispeech-960:
    kind: librispeech
    download: [train-clean-100, train-clean-360, train-other-500, dev-clean, dev-other, test-clean, test-other]
groups:
  - {corpus: lrs, recipes: [avec_ao, avec_vo, avec_av, mirgan]}
  - {corpus: librispeech-960, recipes: [speech2c, voicebox, w2v2_conformer, espnet_conformer]}
