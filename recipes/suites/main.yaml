about: The published experiment, on GRID and LibriSpeech. It quotes the published runs, and trains only the others.
size: main
reuse_published: true
resources: {gpu_memory_gb: 2}
corpora:
  librispeech: {kind: librispeech, download: [train-clean-5, test-clean], clips: librispeech-clips.txt}
# The rows stand in the order of their value, which is the order in which `measure-gpu` trains them.
groups:
  # The hard workload is five times as long as the nominal one. The sweeps at the end chose its rates.
  - &hard {corpus: grid, recipes: [w2v2_conformer], stress: [30], seeds: &three [0, 1, 2], set: &long {updates: 7500}}
  - {<<: *hard, seeds: [3, 4], tries_remedies: false}

  # The nominal workload.
  - {corpus: grid, recipes: [avec_ao], seeds: &five [0, 1, 2, 3, 4]}
  - {corpus: grid, recipes: [w2v2_conformer, speech2c, espnet_conformer, voicebox, mirgan, avec_vo], seeds: *three}
  - {corpus: grid, recipes: [avec_av], seeds: *five}
  - {corpus: librispeech, recipes: [w2v2_finetune], seeds: *three, resources: {memory_gb: 6, gpu_memory_gb: 12}}
  - {corpus: grid, recipes: [mirgan], variants: [clip], precisions: [fp32, fp16], seeds: *three}
  - {corpus: grid, recipes: [mirgan], variants: [fixed], precisions: [fp16], seeds: *three, set: {optimiser.clip: 10}}
  - {corpus: grid, recipes: [mirgan], variants: [reported], precisions: [fp16], set: {updates: 5000}}

  # The stage in which both fairseq reports failed.
  - {corpus: grid, recipes: &fairseq [w2v2_conformer, speech2c], size: pretraining, variants: [reported], seeds: *three}

  # Nothing fails at Speech2C's hard workload, so there is no remedy to try.
  - corpus: grid
    recipes: [speech2c]
    stress: [2.8]
    set: &longer {updates: 10000}
    seeds: *five
    tries_remedies: false

  # Voicebox's hard rate is unsteady in fp32 too, so a user's remedy is not judged there.
  - &voicebox {corpus: grid, recipes: [voicebox], stress: [11], set: &longest {updates: 11000}, seeds: *five, tries_remedies: false}

  # Single remedies, where only half precision fails.
  - <<: *hard
    variants: [clip_asr, large_batch_asr, scale_first, fp32_scores, fp32_batch_norm, qk_norm, logit_clip, watch_mend]
    precisions: [fp16]
  - {<<: *hard, variants: [fp32_scores, fp32_batch_norm], precisions: [bf16]}
  - {<<: *voicebox, variants: [usual_factor, fp32_branches, clip, no_qk_norm], precisions: [fp16], seeds: *three}

  # A sweep has seeds of its own, and sees only the validation split. Only fp32 has a say.
  - &sweep {corpus: grid, recipes: [w2v2_conformer], variants: [reported], precisions: [fp32], seeds: [100, 101], set: {sweep: true}}
  - {<<: *sweep, stress: [11, 15, 21, 30, 42], set: {sweep: true, <<: *long}}
  - {<<: *sweep, stress: [21, 42], precisions: [bf16, fp16], seeds: [100], set: {sweep: true, <<: *long}}
  - {<<: *sweep, recipes: [speech2c]}
  - {<<: *sweep, recipes: [speech2c], stress: [2.8], set: {sweep: true, <<: *longer}}
  # One seed rules this rate out.
  - {<<: *sweep, recipes: [speech2c], stress: [4], precisions: [fp32, bf16, fp16], seeds: [100], set: {sweep: true, <<: *longer}}
  - {<<: *sweep, recipes: [voicebox]}
  - &voicebox_sweep {<<: *sweep, recipes: [voicebox], stress: [8, 11], set: {sweep: true, <<: *longest}}
  - {<<: *voicebox_sweep, stress: [2, 4, 16], seeds: [100]}
  - {<<: *voicebox_sweep, stress: [8], precisions: [fp16]}

  # These stop one update before their fine-tuning would begin.
  - &pretraining_sweep
    <<: *sweep
    recipes: *fairseq
    size: pretraining
    seeds: [100]
    set: &unfinished
      {sweep: true, updates: 4000, stop_at: 2999, pretraining.share: 0.75, pretraining.optimiser.learning_rate: 0.0014,
       schedule: {warmup: 0.1, hold: 0.4}}
  - {<<: *pretraining_sweep, set: {<<: *unfinished, pretraining.optimiser.learning_rate: 0.004}}
  - {<<: *pretraining_sweep, set: {<<: *unfinished, pretraining.optimiser.learning_rate: 0.011}}
  - {<<: *pretraining_sweep, set: {<<: *unfinished, pretraining.optimiser.learning_rate: 0.03}}

timed:
  - {recipes: [avec_ao, avec_vo, avec_av, espnet_conformer, mirgan, speech2c, voicebox, w2v2_conformer], seconds: 4}
  - {recipes: [w2v2_finetune], seconds: 4, set: {batches.seconds: 2}}
