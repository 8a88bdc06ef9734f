about: The reported failures that need long training, brought on by a ladder of learning rates. About 20 core-minutes.
groups:
  # The ladder, for each system as reported.
  - corpus: grid
    recipes: [speech2c, w2v2_conformer]
    variants: [reported]
    precisions: [fp16]
    stress: [1, 10, 100]
    set: &pretrained {updates: 200, pretraining.share: 0.6, decoding.utterances: 8, decoding.babble_db: []}
  - corpus: grid
    recipes: [mirgan]
    variants: [reported]
    precisions: [fp16]
    stress: [1, 10, 30, 100]
    set: &plain {updates: 150, decoding.utterances: 8, decoding.babble_db: []}
  - {corpus: grid, recipes: [voicebox], variants: [reported], precisions: [fp16], stress: [1, 10], set: *plain}

  # Where it fails: the fix, and another precision.
  - {corpus: grid, recipes: [speech2c, w2v2_conformer], variants: [fixed], precisions: [fp16], stress: [100], set: *pretrained}
  - {corpus: grid, recipes: [speech2c, w2v2_conformer], variants: [reported], precisions: [fp32], stress: [100], set: *pretrained}
  - {corpus: grid, recipes: [mirgan], variants: [fixed], precisions: [fp16], stress: [30, 100], set: *plain}
  - {corpus: grid, recipes: [mirgan], variants: [reported], precisions: [fp32, bf16], stress: [100], set: *plain}
  - {corpus: grid, recipes: [voicebox], variants: [fixed, usual_factor, fp32_branches, warmup_cosine], precisions: [fp16], stress: [10], set: *plain}
  - {corpus: grid, recipes: [voicebox], variants: [reported], precisions: [fp32], stress: [10], set: *plain}
