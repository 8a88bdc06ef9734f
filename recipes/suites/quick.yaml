about: Every recipe learns easy synthetic speech in fp32, and goes on in each precision. Under 15 minutes on two cores.
size: quick
resources: {gpu_memory_gb: 2}
groups:
  - &learned
    corpus: synthetic_easy
    recipes: [avec_ao, avec_av, avec_vo, espnet_conformer, mirgan]
    variants: [reported]
    precisions: [fp32]
    forks: [{variants: [reported, fixed], precisions: [fp32, bf16, fp16]}]
  # These two would learn so few sentences by heart.
  - {<<: *learned, recipes: [speech2c, w2v2_conformer], set: {model.dropout: 0.1}}
  # Its fix changes what the weights mean, so that cannot fork.
  - {<<: *learned, recipes: [voicebox], variants: [reported, fixed], forks: [{precisions: [bf16, fp16]}]}
timed:
  - {recipes: [avec_ao, avec_av, avec_vo, espnet_conformer, mirgan, speech2c, voicebox, w2v2_conformer], seconds: 0.5, set: {batches.seconds: 3}}
