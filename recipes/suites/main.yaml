about: The published experiment, on real GRID and LibriSpeech. About 17 core-hours, less what results/ holds already.
size: main
reuse_published: true
groups:
  # The sweep that chooses each hard workload, on seeds of its own and the validation split.
  - &sweep {corpus: grid, recipes: [w2v2_conformer], precisions: [fp16], stress: [21, 28], seeds: [100, 101, 102], set: {sweep: true}}
  - {<<: *sweep, variants: [reported], stress: [15]}
  - {<<: *sweep, recipes: [speech2c], stress: [14]}
  - {<<: *sweep, recipes: [speech2c], variants: [reported], stress: [10]}
  - {<<: *sweep, recipes: [voicebox], stress: [4, 5.6]}
  - {<<: *sweep, recipes: [voicebox], variants: [reported], stress: [4], seeds: [103, 104]}  # its page says why
  - {<<: *sweep, recipes: [voicebox], variants: [reported], stress: [2.8]}

  # The nominal workload. Where a system fails in it, it has five seeds.
  - {corpus: grid, recipes: [avec_ao, avec_av, mirgan], seeds: &five [0, 1, 2, 3, 4]}
  - {corpus: grid, recipes: [avec_vo, espnet_conformer, speech2c, w2v2_conformer, voicebox], seeds: &three [0, 1, 2]}
  - {corpus: librispeech, recipes: [w2v2_finetune], seeds: *three, resources: {memory_gb: 6}}

  # The hard workload.
  - &conformer {corpus: grid, recipes: [w2v2_conformer], stress: [28], seeds: *five}
  - &speech2c {corpus: grid, recipes: [speech2c], stress: [14], seeds: *five}
  - {corpus: grid, recipes: [voicebox], stress: [5.6], seeds: *five, tries_remedies: false}  # a trial would have to train the judge too

  # The remedies. A remedy for the Conformer's scores is tried with its second fault mended.
  - {<<: *conformer, precisions: [fp16], variants: [lower_lr_asr, clip_asr, large_batch_asr, fp32_scores, fp32_batch_norm, watch_mend]}
  - <<: *conformer
    precisions: [fp16]
    variants: [scale_first, logit_clip, score_penalty, soft_cap, independent_decay, qk_norm]
    set: {fp32_batch_norm: true}
  - <<: *speech2c
    precisions: [fp16]
    variants: [lower_lr_asr, clip_asr, large_batch_asr, wavlm, fp32_scores, logit_clip, score_penalty, soft_cap, independent_decay, qk_norm]
  - {corpus: grid, recipes: [mirgan], variants: [no_clip], precisions: [fp16], seeds: *five}

timed:
  - {recipes: [avec_ao, avec_vo, avec_av, espnet_conformer, mirgan, speech2c, voicebox, w2v2_conformer], seconds: 4}
  - {recipes: [w2v2_finetune], seconds: 4, set: {batches.seconds: 2}}
  # In fp32 a remedy that only widens a type would cost nothing.
  - recipes: [w2v2_conformer]
    precisions: [bf16]
    variants: [reported, fixed, lower_lr_asr, clip_asr, large_batch_asr, fp32_scores, scale_first, logit_clip, score_penalty, soft_cap, independent_decay, qk_norm]
    seconds: 3
  - recipes: [speech2c]
    precisions: [bf16]
    variants: [reported, fixed, lower_lr_asr, clip_asr, large_batch_asr, wavlm, fp32_scores, logit_clip, score_penalty, soft_cap, independent_decay, qk_norm]
    seconds: 3
