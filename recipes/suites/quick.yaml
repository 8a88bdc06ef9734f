about: Every recipe on synthetic speech, with short budgets. Under 15 minutes on two cores, and no download.
groups:
  - corpus: synthetic
    recipes: [avec_ao, avec_vo, avec_av, mirgan]
    set: {updates: 60, batches.seconds: 8, batches.joined: 0, decoding.babble_db: [], decoding.utterances: 12}
  - corpus: synthetic
    recipes: [espnet_conformer]
    set: {updates: 50, batches.seconds: 8, batches.joined: 0, decoding.utterances: 12}
  - corpus: synthetic
    recipes: [speech2c, w2v2_conformer]
    set: {updates: 60, batches.seconds: 8, batches.joined: 0, pretraining.batches.seconds: 8, decoding.utterances: 12}
  - corpus: synthetic
    recipes: [voicebox]
    set: {updates: 60, batches.seconds: 5, labels.teacher.updates: 300, decoding.utterances: 4, decoding.ode_steps: 2}
