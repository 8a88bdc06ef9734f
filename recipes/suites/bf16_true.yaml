about: Training with bf16 weights alone, and its remedies. About 1.2 core-hours, and a download of 380 MB.
reuse_published: true
groups:
  # A published checkpoint, at the two usual rates of 2e-5 and 1e-4.
  - corpus: grid
    recipes: [w2v2_finetune]
    variants: [reported, stochastic_rounding, kahan, master_weights]
    precisions: [bf16-true]
    stress: [0.2, 1]
    seeds: &three [0, 1, 2]
    tries_remedies: false
    set: {batches.seconds: 3, held_out_every: 40, decoding.utterances: 30, decoding.validation_utterances: 4}
    resources: {memory_gb: 6}

  # A small model from scratch, at its nominal rate.
  - {corpus: grid, recipes: [w2v2_conformer], size: main, variants: [reported, master_weights], precisions: [bf16-true], seeds: *three}
