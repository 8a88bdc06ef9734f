# (download) → prepare → (targets) → train → (forks) → speed → report. Each job is one `nanbench` command.

import os
import sys

from nanbench.bench.workflow.announcements import closing_words
from nanbench.bench.workflow.console import show_progress
from nanbench.bench.workflow.engine import as_typed, plain_errors, prepare_jobs, review, typed_goals
from nanbench.bench.workflow.jobs import each
from nanbench.bench.workflow.plan import REPORT_FILES, Plan

with plain_errors():
    plan = Plan(as_typed(config), typed_goals())
    review(plan, is_main_process=workflow.is_main_process)
prepare_jobs()

OUT = plan.out


onstart:
    if not workflow.output_settings.verbose:
        show_progress(log)


onsuccess:
    print(closing_words(plan, workflow.dag_settings.targets), file=sys.stderr)


rule all:
    input:
        plan.report_files(),


for recipe in plan.recipes:

    rule:
        name:
            recipe
        input:
            plan.report_files(recipe),


rule download:
    output:
        f"{OUT}/downloads/{{name}}.done",
    log:
        f"{OUT}/downloads/{{name}}.log",
    localrule: True  # a compute node may have no network
    conda:
        "envs/conda.yaml"
    resources:
        machine_share=1,
    params:
        arguments=lambda wildcards: plan.corpora.download[wildcards.name].arguments,
        out=subpath(output[0], parent=True),
    shell:
        "nanbench download {params.arguments:q} --out {params.out:q} >{log:q} 2>&1"


rule prepare:
    input:
        lambda wildcards: plan.corpora.prepare[wildcards.name].inputs,
    output:
        f"{OUT}/data/{{name}}/summary.json",
    log:
        f"{OUT}/data/{{name}}/log.txt",
    conda:
        "envs/conda.yaml"
    threads: workflow.cores
    resources:
        mem_mb=each(plan.corpora.prepare, "memory_mb"),
        runtime=each(plan.corpora.prepare, "minutes"),
        machine_share=1,
    params:
        arguments=lambda wildcards: plan.corpora.prepare[wildcards.name].arguments,
        out=subpath(output[0], parent=True),
    shell:
        "nanbench prepare {params.arguments:q} --out {params.out:q} --jobs {threads} >{log:q} 2>&1"


rule targets:
    input:
        lambda wildcards: ancient(plan.training.targets[wildcards.name].inputs),
    output:
        update(f"{OUT}/targets/{{name}}/targets.pt"),
    log:
        f"{OUT}/targets/{{name}}/log.txt",
    priority: 1
    conda:
        "envs/conda.yaml"
    resources:
        gpu=each(plan.training.targets, "gpus"),
        mem_mb=each(plan.training.targets, "memory_mb"),
        runtime=each(plan.training.targets, "minutes"),
        machine_share=1,
    params:
        arguments=lambda wildcards: plan.training.targets[wildcards.name].arguments,
        out=subpath(output[0], parent=True),
    shell:
        "nanbench targets {params.arguments:q} --out {params.out:q} --gpus {resources.gpu} >{log:q} 2>&1"


# The checkpoint is no declared output, as Snakemake would delete it before the run could go on from it.
# Nor may it delete a record, or judge one by its date: `review` finds what is stale, by content.
rule train:
    input:
        lambda wildcards: ancient(plan.training.train[wildcards.name].inputs),
    output:
        update(f"{OUT}/cells/{{name}}/record.json"),
    log:
        f"{OUT}/cells/{{name}}/log.txt",
    conda:
        "envs/conda.yaml"
    threads: each(plan.training.train, "cores")
    resources:
        nodes=1,
        gpu=each(plan.training.train, "gpus"),
        card_mb=each(plan.training.train, "gpu_memory_mb"),
        mem_mb=each(plan.training.train, "memory_mb"),
        runtime=each(plan.training.train, "minutes"),
        machine_share=each(plan.training.train, "machine_share"),
    params:
        out=subpath(output[0], parent=True),
        arguments=lambda wildcards: plan.training.train[wildcards.name].arguments,
    shell:
        "OMP_NUM_THREADS=1 nanbench train {params.arguments:q} --out {params.out:q} --gpus {resources.gpu} --own-gpu "
        "--gpu-memory {resources.card_mb} >{log:q} 2>&1"


rule speed:
    output:
        f"{OUT}/speed/{{name}}/speed.json",
    log:
        f"{OUT}/speed/{{name}}/log.txt",
    conda:
        "envs/conda.yaml"
    resources:
        gpu=each(plan.measuring.speed, "gpus"),
        mem_mb=each(plan.measuring.speed, "memory_mb"),
        runtime=each(plan.measuring.speed, "minutes"),
        machine_share=each(plan.measuring.speed, "machine_share"),
    params:
        out=subpath(output[0], parent=True),
        arguments=lambda wildcards: plan.measuring.speed[wildcards.name].arguments,
    shell:
        "OMP_NUM_THREADS=1 nanbench speed {params.arguments:q} --out {params.out:q} --gpus {resources.gpu} >{log:q} 2>&1"


rule memory:
    output:
        f"{OUT}/memory/{{name}}/memory.json",
    log:
        f"{OUT}/memory/{{name}}/log.txt",
    conda:
        "envs/conda.yaml"
    resources:
        mem_mb=each(plan.measuring.memory, "memory_mb"),
        runtime=each(plan.measuring.memory, "minutes"),
        machine_share=1,
    params:
        out=subpath(output[0], parent=True),
        arguments=lambda wildcards: plan.measuring.memory[wildcards.name].arguments,
    shell:
        "nanbench memory {params.arguments:q} --out {params.out:q} >{log:q} 2>&1"


# The end of a sweep's run decides which runs follow.
checkpoint ended:
    input:
        f"{OUT}/cells/{{name}}/record.json",
    output:
        touch(f"{OUT}/cells/{{name}}/ended"),
    localrule: True


# When a job runs again, Snakemake looks no further than the `ancient` inputs that it makes. Without `made_from`, it
# would then end with runs and the report left undone.
rule report:
    input:
        made_from=lambda wildcards: plan.made_from(wildcards.name),
        ends=lambda wildcards: [f"{OUT}/cells/{name}/ended" for name in plan.needs.awaited(wildcards.name)],
        records=lambda wildcards: list(plan.needs.fixed[wildcards.name]),
        decided=lambda wildcards: plan.needs.decided(wildcards.name, lambda name: checkpoints.ended.get(name=name)),
    output:
        [f"{OUT}/report/{{name}}/{file}" for file in REPORT_FILES],
    log:
        f"{OUT}/report/{{name}}/log.txt",
    localrule: True
    conda:
        "envs/conda.yaml"
    resources:
        machine_share=1,
    params:
        out=subpath(output[0], parent=True),
    shell:
        "printf '%s\\n' {input.records:q} {input.decided:q} | nanbench report - --out {params.out:q} --quiet >{log:q} 2>&1"


# The only rule that writes to the checkout. It trains nothing, so a suite can be published in pieces.
rule publish:
    log:
        f"{OUT}/publish.log",
    localrule: True
    conda:
        "envs/conda.yaml"
    params:
        records=lambda wildcards: plan.finished_records(),
        script=os.path.join(workflow.basedir, "results/publish.py"),
    shell:
        "python {params.script:q} {params.records:q} >{log:q} 2>&1"
