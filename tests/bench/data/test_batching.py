import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nanbench.bench.config.schema import Batches, Schedule, Units
from nanbench.bench.corpora.store import Corpus
from nanbench.bench.data.babble import add_babble
from nanbench.bench.data.batching import Examples, TrainingBatches, pack
from nanbench.bench.data.frame_labels import align
from nanbench.bench.data.units import Characters, Subwords, train_subwords
from nanbench.bench.training.schedule import rate_share
from nanbench.errors import InputError


@pytest.fixture
def examples(small_corpus):
    train = Corpus(small_corpus).train
    labels = [np.arange(samples // 320 + 1) for samples in train.samples]
    return Examples(train, Characters([]), train, True, labels, 320)


@given(st.lists(st.integers(1, 100_000), min_size=1), st.floats(0.1, 20))
def test_packing_keeps_every_clip_and_the_limit(lengths, seconds):
    batches = pack(range(len(lengths)), np.array(lengths), seconds)
    assert [index for batch in batches for index in batch] == list(range(len(lengths)))
    assert all(len(batch) == 1 or len(batch) * max(lengths[at] for at in batch) <= seconds * 16000 for batch in batches)


def test_an_epoch_has_each_clip_once_and_bucketing_saves_padding(examples):
    padding, samples = {}, examples.split.samples
    for order in ("bucketed", "shuffled"):
        batches, seen, padded = TrainingBatches(examples, Batches(seconds=8, order=order), 0), [], 0
        for indices in map(batches.indices, range(len(samples))):
            if len(seen) < len(samples):
                seen, padded = seen + indices, padded + len(indices) * samples[indices].max()
        assert sorted(seen) == list(range(len(samples)))
        padding[order] = 1 - samples.sum() / padded
    assert padding["bucketed"] < 0.1 < padding["shuffled"]


def test_a_crop_keeps_labels_and_lips_in_step_with_the_sound(examples):
    batches = TrainingBatches(examples, Batches(seconds=2, crop=0.5), 0)
    batch = batches.batch(3, 0)
    assert batch["labels"][:, 0].any()
    for row, index in enumerate(batches.indices(3)):
        start = 320 * int(batch["labels"][row, 0])
        assert np.array_equal(batch["sound"][row] * 32768, examples.split.sound(index)[start : start + 8000])
        assert np.array_equal(batch["mouths"][row, 0], examples.split.mouths(index)[start // 640])


def test_joined_clips_keep_all_their_words_and_a_frame_for_each_640_samples(examples):
    batches = TrainingBatches(examples, Batches(seconds=8, joined=0.5, joined_clips=100), 0)
    joined, texts = batches.batch(0, 0.4), [examples.split.texts[index] for index in batches.indices(0)]
    assert examples.tokeniser.decode(joined["tokens"][0].tolist()) == " ".join(texts)
    assert joined["mouths"].shape[1] == joined["samples"][0] // 640 + 1
    assert len(batches.batch(0, 0.5)["sound"]) == len(texts) > 1


@pytest.mark.parametrize("decibels", [-5, 10])
def test_babble_has_the_asked_ratio(examples, decibels):
    sound = examples.split.sound(0).astype(np.float32) / 32768
    noise = add_babble(sound, examples.split, decibels, np.random.RandomState(0)) - sound
    assert 10 * np.log10(np.sum(sound**2) / np.sum(noise**2)) == pytest.approx(decibels, abs=0.01)


@pytest.mark.parametrize("update", [1, 5000, 10_000, 90_000])
def test_the_inverse_square_root_schedule_is_avecs_formula(update):
    rate = 2 * 360**-0.5 * 10_000**-0.5 * rate_share(Schedule(warmup=0.1, decay="inverse_sqrt"), update, 100_000)
    assert rate == pytest.approx(2 * 360**-0.5 * min(update**-0.5, update * 10_000**-1.5))


@pytest.mark.parametrize(("decay", "middle"), [("linear", 0.525), ("cosine", 0.525), ("exponential", 0.05**0.5)])
def test_a_schedule_rises_holds_and_falls_to_its_final_share(decay, middle):
    schedule = Schedule(warmup=0.1, hold=0.4, decay=decay, final=0.05)
    shares = [rate_share(schedule, update, 10_000) for update in (500, 1000, 5000, 7500, 10_000)]
    assert shares == pytest.approx([0.5, 1, 1, middle, 0.05], abs=1e-3)


@pytest.mark.parametrize("kind", ["characters", "bpe", "unigram"])
def test_units_spell_the_text_back_and_leave_0_to_the_blank(kind):
    texts = ["we left at 9", "naïve o'clock", "set blue by z"] * 5
    units = (
        Characters(texts) if kind == "characters" else Subwords(train_subwords(texts, Units(kind=kind, size=40)), 40)
    )
    for text in texts:
        assert units.decode(units.encode(text)) == text
        assert all(0 < token < units.size for token in units.encode(text))


def test_alignment_stretches_each_spike_to_the_next_and_ends_words_in_silence():
    spikes = torch.tensor([0, 5, 0, 6, 1, 0, 0, 0, 0, 0, 7, 0])  # "5 6", a space, "7"
    log_probs = (torch.nn.functional.one_hot(spikes, 8) * 20.0).log_softmax(-1)
    labels = align(log_probs, [5, 6, 1, 7], [[5, 6], [7]], 48).tolist()
    first_5, last_6, last_7 = 1 + 3 * 5, 1 + 3 * 6 + 2, 1 + 3 * 7 + 2
    assert labels == [0] * 4 + [first_5] * 8 + [last_6] * 12 + [0] * 16 + [last_7] * 8
    assert not len(align(log_probs[:3], [5, 6, 1, 7], [[5, 6], [7]], 12))


def test_a_stage_may_train_on_one_part_of_the_split(small_corpus):
    split = Corpus(small_corpus).train
    split.subsets = ["first"] * 5 + ["rest"] * (len(split) - 5)
    examples = Examples(split, Characters([]), split)
    batches = TrainingBatches(examples, Batches(seconds=8, subset="first"), 0)
    assert {index for number in range(9) for index in batches.indices(number)} == set(range(5))
    with pytest.raises(InputError, match="first"):
        TrainingBatches(examples, Batches(seconds=8, subset="frist"), 0)
