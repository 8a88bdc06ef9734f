import json
from collections import defaultdict
from itertools import groupby, product

import jiwer
import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st

from nanbench.bench.corpora.text import normalise
from nanbench.bench.scoring.ctc_search import beam_search, greedy_search
from nanbench.bench.scoring.wer import WordErrors


def sentences(shortest):
    return st.lists(st.sampled_from(["a", "b", "c", "it's"]), min_size=shortest, max_size=8).map(" ".join)


@given(st.lists(st.tuples(sentences(1), sentences(0)), min_size=1, max_size=6))
def test_wer_agrees_with_jiwer(pairs):
    references, hypotheses = map(list, zip(*pairs, strict=True))
    assert WordErrors.between(references, hypotheses).wer == pytest.approx(100 * jiwer.wer(references, hypotheses))


def test_the_interval_agrees_with_scipys_bootstrap():
    random = np.random.default_rng(0)
    words = random.integers(3, 20, 300)
    errors = random.binomial(words, 0.2)
    ours = WordErrors.between(["a " * n for n in words], ["a " * n for n in words - errors]).interval()
    theirs = scipy.stats.bootstrap(
        (errors, words), lambda e, w: 100 * e.sum() / w.sum(), paired=True, method="percentile", rng=0
    )
    assert ours == pytest.approx(tuple(theirs.confidence_interval), abs=0.15)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("WE LEFT AT 9 {LG}", "we left at 9"),
        ("“Don’t,” she said—twice. [noise]", "don't she said twice"),
        ("'quoted' cafe\u0301 co\u00adop\u00a0<unk>", "quoted café coop unk"),
    ],
)
def test_normalising(text, expected):
    assert normalise(text) == expected == normalise(expected)


def likeliest(odds):
    """By summing over every path."""
    totals = defaultdict(float)
    for path in product(range(odds.shape[1]), repeat=len(odds)):
        totals[tuple(unit for unit, _ in groupby(path) if unit)] += odds[range(len(odds)), path].prod()
    return list(max(totals, key=totals.get))


@given(st.integers(0, 10_000))
def test_a_wide_beam_finds_the_likeliest_transcript(seed):
    odds = np.random.default_rng(seed).dirichlet([1, 1, 1], 5)
    assert beam_search(np.log(odds), 100) == likeliest(odds)


def test_the_beam_beats_greedy_where_paths_add_up():
    log_probs = np.log([[0.6, 0.4], [0.6, 0.4]])
    assert (greedy_search(log_probs), beam_search(log_probs, 2)) == ([], [1])


@pytest.mark.parametrize(("ctc_weight", "expected"), [(0.9, [[1, 2], [1]]), (0.1, [[2], [2]])])
def test_the_joint_search_follows_whichever_has_the_weight_and_ignores_padding(ctc_weight, expected):
    from nanbench.bench.scoring.joint_search import joint_search

    ctc = (torch.nn.functional.one_hot(torch.tensor([[1, 0, 0, 2]] * 2), 3) * 8.0).log_softmax(-1)

    def says_two(prefixes, memory, lengths):
        return (torch.eye(4)[2 if prefixes.shape[1] == 1 else 3] * 8).log_softmax(-1).expand(len(prefixes), -1)

    found = joint_search(
        says_two, torch.zeros(2, 4, 1), torch.tensor([4, 3]), ctc, end=3, beam=3, ctc_weight=ctc_weight
    )
    assert found == expected


@pytest.mark.parametrize(
    "saved",
    [
        b"u1 a b c\nu2 d e\nu3\n",
        b"\xef\xbb\xbfu2\tD  E.\r\n\r\nu3 \r\nu1 A, b c",
        "u1 a b c\ru2 d e\ru3\r".encode("utf-16"),
    ],
)
def test_score_reads_files_as_people_save_them(cli, tmp_path, saved):
    (tmp_path / "ref").write_bytes(saved)
    (tmp_path / "hyp").write_text("u3 extra\nu1 a x c\n")
    result = json.loads(cli("score", tmp_path / "ref", tmp_path / "hyp", "--json"))
    assert (result["wer"], result["errors"], result["words"], result["missing"]) == (80, 4, 5, 1)


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        (b"u1 a\nu1 b\n", 'ref, line 2: "u1" appears twice'),
        (b"u1 a\nu2 caf\xe9\n", "ref, line 2: not UTF-8"),
        (b"u2 a\n", 'such as "u1"'),
        (b"u1\n", "holds no words"),
        (b"u1,a b\nu2,c\n", "a table without a header"),
        (b"u1\tspeaker\ta b\n", "a table without a header"),
        (b"id,text\nu1,NaN\n", 'the text of "u1" is missing'),
        (b'[{"id": "u1", "text": "a"}]', "one JSON object"),
    ],
)
def test_score_names_what_is_wrong(cli, tmp_path, reference, message):
    (tmp_path / "ref").write_bytes(reference)
    (tmp_path / "hyp").write_text("u1 a\n")
    assert message in cli("score", tmp_path / "ref", tmp_path / "hyp", fails=True)


@pytest.mark.parametrize(
    "form",
    [
        "id,text\nu1,the cat {}\nu2,it is fine\n",
        "Results\n\nTranscript;Speaker;Utt ID\nthe cat {};s;u1\nit is fine;s;u2\n",
        "id\ttext\nu1\tthe cat {}\nu2\tit is fine\n",
        "id text\nu1 the cat {}\nu2 it is fine\n",
        "the cat {} (u1)\nit is fine (u2)\n",
        '{{"id": 1, "text": "the cat {}"}}\n{{"id": 2, "text": "it is fine"}}\n',
        "audio_filepath,text,pred_text\na.wav,the cat sat,the cat sit\nb.wav,it is fine,it is fine\n",
    ],
)
def test_score_reads_tables(cli, tmp_path, form):
    for name, word in (("ref", "sat"), ("hyp", "sit")):
        (tmp_path / name).write_text(form.format(word))
    assert "1 errors in 6 words" in cli("score", tmp_path / "ref", tmp_path / "hyp")


@pytest.mark.parametrize(
    ("reference", "hypothesis", "expected"),
    [
        ("STRASSE İstanbul ΟΔΟΣ", "straße istanbul οδος", "WER 0.00%"),
        ("ISPARTA İLİ", "ısparta ili", "WER 0.00%"),
        ("sınır", "sinir", "WER 100.00%"),
        ("今天天气很好，我们去公园", "今天 天气 很好 我们 去 公圆", "CER 9.09%"),
        ("今天 天气 很好 公园", "今天 天气 很好 公圆", "WER 25.00%"),
        ("สวัสดีครับ", "สวัสดีครบ", "CER 10.00%"),
    ],
)
def test_other_languages(cli, tmp_path, reference, hypothesis, expected):
    for name, text in (("ref", reference), ("hyp", hypothesis)):
        (tmp_path / name).write_text(f"u1 {text}")
    said = cli("score", tmp_path / "ref", tmp_path / "hyp")
    assert said.startswith(expected) and ("by character" in said) == ("CER" in expected)


@given(*[st.text("天气好公园", min_size=least, max_size=12) for least in (1, 0)])
def test_cer_agrees_with_jiwer(reference, hypothesis):
    found = WordErrors.between([reference], [hypothesis], "character").wer
    assert found == pytest.approx(100 * jiwer.cer(reference, hypothesis))


@given(st.text("aßiİǰσςﬁé ", min_size=1, max_size=12))
def test_case_is_never_an_error(text):
    assert WordErrors.between([text], [text.upper()]).errors == 0
