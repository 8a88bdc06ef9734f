# Use it with `--workflow-profile slurm`. A suite's `resources` say what each cell asks for.
executor: slurm
jobs: 100
cores: 100  # no job asks for more
set-threads: {prepare: 8}
# Slurm puts a pre-empted job back in the queue. One that runs out of time, or whose node fails, is submitted again.
# Either way it goes on from its checkpoint. A job whose input was refused is not.
slurm-requeue: true
retries: 10
latency-wait: 60
keep-going: true
printshellcmds: true
quiet: [reason, host]
rerun-incomplete: true
nolock: true
rerun-triggers: [mtime, params, input]
scheduler: greedy
