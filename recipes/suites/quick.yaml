about: Every recipe on synthetic speech, with short budgets. Minutes on two cores, and no download.
groups:
  - corpus: synthetic
    recipes: [avec_ao, avec_vo, avec_av]
    set: {updates: 60, decoding.babble_db: [-5]}
