"""Our layers against what the reports' own programs gave, as benchmarks/upstream_layers.py recorded it."""

import json
from pathlib import Path

import pytest
from upstream.our_layers import our_layer
from upstream.probing import CASES, measure, summary, values_of


def measured(name, variant="reported"):
    layer, shapes = our_layer(name, variant)
    return summary(measure(CASES[name], layer, values_of(CASES[name], shapes)))


def recorded(name):
    return json.loads((Path(__file__).with_name("upstream") / f"{name}.json").read_text())


@pytest.mark.parametrize("name", CASES)
def test_a_layer_gives_upstreams_outputs_and_gradients_and_overflows_where_it_does(name):
    ours, theirs = measured(name), recorded(name)
    # Voicebox turns its registers by 10,000 radians, and its sharp attention magnifies the rounding of that angle.
    tolerance = 1e-2 if name == "voicebox" else 2e-4
    assert ours["output"] == pytest.approx(theirs["output"], abs=tolerance * max(map(abs, theirs["output"])))
    largest = max(map(abs, theirs["gradients"].values()))
    assert ours["gradients"] == pytest.approx(theirs["gradients"], abs=tolerance * largest)
    for probe, factor in theirs["overflows"].items():
        assert ours["overflows"][probe] == (factor and pytest.approx(factor, rel=0.05))


def test_the_comparison_tells_a_remedy_from_upstreams_arithmetic():
    probe = "query and key weights"
    gained = measured("conformer", "scale_first")["overflows"][probe] / recorded("conformer")["overflows"][probe]
    assert gained == pytest.approx(8**0.25, rel=0.05)  # scores are square in these weights, and the depth is 8
