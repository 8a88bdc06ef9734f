# (download) → prepare → (targets) → train → report. Each job is one `nanbench` command.

import sys

from nanbench.workflow import REPORT_FILES, Plan, command_line_targets, plain_errors

with plain_errors():
    plan = Plan(config)
    plan.require_targets(command_line_targets())

OUT = plan.out


onsuccess:
    print(plan.closing_words(workflow.dag_settings.targets), file=sys.stderr)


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
    conda:
        "envs/conda.yaml"
    params:
        arguments=lambda wildcards: plan.download[wildcards.name].arguments,
        out=subpath(output[0], parent=True),
    shell:
        "nanbench download {params.arguments:q} --out {params.out:q} 2>&1 | tee {log:q}"


rule prepare:
    input:
        lambda wildcards: plan.prepare[wildcards.name].inputs,
    output:
        f"{OUT}/data/{{name}}/summary.json",
    log:
        f"{OUT}/data/{{name}}/log.txt",
    conda:
        "envs/conda.yaml"
    threads: workflow.cores
    params:
        arguments=lambda wildcards: plan.prepare[wildcards.name].arguments,
        out=subpath(output[0], parent=True),
    shell:
        "nanbench prepare {params.arguments:q} --out {params.out:q} --jobs {threads} 2>&1 | tee {log:q}"


rule targets:
    input:
        lambda wildcards: plan.targets[wildcards.name].inputs,
    output:
        f"{OUT}/targets/{{name}}/targets.pt",
    log:
        f"{OUT}/targets/{{name}}/log.txt",
    priority: 1
    conda:
        "envs/conda.yaml"
    params:
        arguments=lambda wildcards: plan.targets[wildcards.name].arguments,
        out=subpath(output[0], parent=True),
    shell:
        "nanbench targets {params.arguments:q} --out {params.out:q} 2>&1 | tee {log:q}"


# The checkpoint is no declared output, as Snakemake would delete it before the run could go on from it.
rule train:
    input:
        lambda wildcards: plan.train[wildcards.name].inputs,
    output:
        f"{OUT}/cells/{{name}}/record.json",
    log:
        f"{OUT}/cells/{{name}}/log.txt",
    conda:
        "envs/conda.yaml"
    params:
        out=subpath(output[0], parent=True),
        arguments=lambda wildcards: plan.train[wildcards.name].arguments,
    shell:
        "nanbench train {params.arguments:q} --out {params.out:q} 2>&1 | tee {log:q}"


rule report:
    input:
        lambda wildcards: plan.report[wildcards.name].inputs,
    output:
        [f"{OUT}/report/{{name}}/{file}" for file in REPORT_FILES],
    log:
        f"{OUT}/report/{{name}}/log.txt",
    conda:
        "envs/conda.yaml"
    params:
        out=subpath(output[0], parent=True),
    shell:
        "nanbench report {input:q} --out {params.out:q} --quiet 2>&1 | tee {log:q}"
