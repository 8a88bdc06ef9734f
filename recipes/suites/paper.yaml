about: The published sizes on LibriSpeech 960 h and LRS, for tens of thousands of GPU-hours. Untried beyond its dry run.
size: paper
resources: {gpus: 1, memory_gb: 64, hours: 48}  # more GPUs share the same batch
corpora:
  librispeech-960:
    kind: librispeech
    download: [train-clean-100, train-clean-360, train-other-500, dev-clean, dev-other, test-clean, test-other]
groups:
  - {corpus: lrs, recipes: [avec_ao, avec_vo, avec_av, mirgan]}
  - {corpus: librispeech-960, recipes: [espnet_conformer]}
  - {corpus: librispeech-960, recipes: [voicebox], resources: {gpus: 8, hours: 120}}
  # These pre-train on all 960 hours. Their fine-tuning schedules were made for 100.
  - &pretrained {corpus: librispeech-960, recipes: [speech2c], set: {batches.subset: train-clean-100}, resources: {gpus: 4}}
  - {<<: *pretrained, recipes: [w2v2_conformer], resources: {gpus: 8, hours: 72}}
