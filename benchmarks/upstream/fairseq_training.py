"""fairseq's own command for training. FP32 names the modules that the fix runs in fp32, if there is to be one."""

import os

from fairseq.trainer import Trainer
from fairseq_cli.hydra_train import cli_main

from upstream.fixes import run_in_fp32

if pattern := os.environ.get("FP32"):
    begin = Trainer.__init__

    def begin_with_fix(trainer, *args, **kwargs):
        begin(trainer, *args, **kwargs)
        run_in_fp32(trainer.get_model(), pattern)

    Trainer.__init__ = begin_with_fix
cli_main()
