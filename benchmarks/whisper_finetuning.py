"""Fine-tuning whisper-tiny for 50 updates under bf16 autocast: a healthy run of someone else's model."""

import sys
from pathlib import Path

import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

import nanbench
from nanbench.bench.corpora.store import Corpus

torch.manual_seed(0)
torch.set_num_threads(1)
clips, name = Corpus(Path(sys.argv[1])).train, "openai/whisper-tiny"
processor, model = WhisperProcessor.from_pretrained(name), WhisperForConditionalGeneration.from_pretrained(name).train()
optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
for number in range(50):
    features = processor(clips.sound(number) / 32768, sampling_rate=16000, return_tensors="pt").input_features
    labels = processor.tokenizer(clips.texts[number], return_tensors="pt").input_ids[:, 1:]
    with nanbench.autocast("bf16"):
        loss = model(features, labels=labels).loss
    optimizer.zero_grad()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    print(number + 1, f"{loss.item():.3f}", flush=True)
