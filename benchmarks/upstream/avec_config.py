"""A config for AVEC's own main.py: its audio model with one block in each stage, on short LibriSpeech clips."""

import os
from pathlib import Path

import nnet
import soundfile
import torch

from upstream.fixes import run_in_fp32

torch.manual_seed(0)
LETTERS, MOST_SAMPLES = "_ 'ABCDEFGHIJKLMNOPQRSTUVWXYZ", 5 * 16000


def clips():
    for listing in sorted(Path(os.environ["SPEECH"]).rglob("*.trans.txt")):
        for name, text in (line.split(None, 1) for line in listing.read_text().splitlines()):
            sound = torch.from_numpy(soundfile.read(listing.with_name(f"{name}.flac"), dtype="float32")[0])
            if len(sound) <= MOST_SAMPLES:
                # The model has a frame for each 80 ms, which is too few for letters. So it learns their initials.
                initials = torch.tensor([LETTERS.index(word[0]) for word in text.split()])
                yield sound, torch.tensor(len(sound)), initials, torch.tensor(len(initials))


class Clips(list):
    batch_size, shuffle = 2, True
    collate_fn = nnet.CollateFn(
        [{"axis": 0, "padding": True}, {"axis": 1}], ({"axis": 2, "padding": True}, {"axis": 3})
    )


model = nnet.AudioEfficientConformerInterCTC(len(LETTERS), interctc_blocks=[])
model.encoder = nnet.AudioEfficientConformerEncoder(vocab_size=len(LETTERS), interctc_blocks=[], num_blocks=[1, 1, 1])
optimizer = nnet.Adam(model.parameters(), lr=float(os.environ["RATE"]), betas=(0.9, 0.98), eps=1e-9, weight_decay=1e-6)
model.compile(nnet.CTCLoss(zero_infinity=True, assert_shorter=False), loss_weights=None, optimizer=optimizer)
if os.environ["VARIANT"] == "fixed":
    run_in_fp32(model, "self_att_module$")

training_dataset, precision, eval_training, callback_path = Clips(clips()), torch.float16, False, "callbacks"
epochs, saving_period_epoch = int(os.environ["UPDATES"]) // (len(training_dataset) // Clips.batch_size), None
