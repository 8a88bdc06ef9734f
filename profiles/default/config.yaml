# Snakemake applies this profile by itself.
cores: all
keep-going: true
printshellcmds: true
quiet: [reason, host]
# A killed run goes on with the same command. Each job locks its own folder, and those locks die with it.
rerun-incomplete: true
nolock: true
# A cell's settings are in its path, so editing a rule need not retrain it.
rerun-triggers: [mtime, params, input]
# A cell that is timed takes all of this, and any other job a thousandth.
resources: [machine_share=1000]
# Jobs are alike, so there is nothing for a solver to weigh.
scheduler: greedy
