about: Every recipe on synthetic speech, with short budgets. Under 15 minutes on two cores, and no download.
groups:
  - corpus: synthetic
    recipes: [avec_ao]
    set: &light {updates: 250, batches.seconds: 5, batches.joined: 0, decoding.babble_db: [], decoding.utterances: 20,
                 decoding.beam: 4}
  - {corpus: synthetic, recipes: [avec_vo, avec_av, mirgan, espnet_conformer], set: {<<: *light, updates: 80}}
  - {corpus: synthetic, recipes: [w2v2_conformer], set: {<<: *light, updates: 180, pretraining.batches.seconds: 4}}
  # It stays finite but stalls, with 180 updates too.
  - {corpus: synthetic, recipes: [speech2c], set: {<<: *light, updates: 80, pretraining.batches.seconds: 4}}
  - corpus: synthetic
    recipes: [voicebox]
    set: {<<: *light, updates: 80, labels.teacher.updates: 300, decoding.utterances: 4, decoding.ode_steps: 2}
