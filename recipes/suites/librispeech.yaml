about: Each audio recipe on a little LibriSpeech, briefly, for real speech of varied length. Too little to recognise.
groups:
  - corpus: librispeech
    recipes: [avec_ao]
    precisions: [fp16]
    set: &brief {updates: 60, batches.joined: 0, decoding.babble_db: [], decoding.utterances: 3, decoding.beam: 1}
  - {corpus: librispeech, recipes: [speech2c, w2v2_conformer, espnet_conformer], variants: [fixed], precisions: [fp16], set: *brief}
  - corpus: librispeech
    recipes: [voicebox]
    variants: [fixed]
    precisions: [fp16]
    set: {updates: 60, batches.crop: 5, labels.teacher.updates: 60, decoding.utterances: 3, decoding.ode_steps: 1}
