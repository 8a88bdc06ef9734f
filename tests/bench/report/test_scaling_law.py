from itertools import product

import numpy as np
import pytest
from scaling_law import Law, Observation, Setting

GRID = [Setting(*axes) for axes in product((1e-5, 2e-5, 4e-5), (64, 128, 192), (1, 2))]


def drawn(random, setting):
    """The true law, with a scatter of 20%."""
    return 10 * setting.slope**-0.75 * setting.width**-0.4 * setting.blocks**-0.1 * random.lognormal(0, 0.2)


def test_without_lower_bounds_the_fit_is_least_squares():
    random = np.random.default_rng(0)
    seen = [Observation(setting, drawn(random, setting), False) for setting in GRID * 2]
    terms = np.array([[1, *np.log(each.setting)] for each in seen])
    expected, (squares,), *_ = np.linalg.lstsq(terms, np.log([each.update for each in seen]))
    law = Law.fitted_to(seen)
    assert law.coefficients == pytest.approx(expected, abs=1e-3)
    assert law.scatter == pytest.approx(np.sqrt(squares / (36 - 4)), rel=1e-3)


def test_runs_that_were_stopped_early_do_not_flatten_the_law():
    random = np.random.default_rng(1)
    updates = [(setting, drawn(random, setting)) for setting in GRID * 20]
    bounded = Law.fitted_to([Observation(setting, min(update, 5000), update > 5000) for setting, update in updates])
    naive = Law.fitted_to([Observation(setting, min(update, 5000), False) for setting, update in updates])
    assert bounded.coefficients[1:] == pytest.approx([-0.75, -0.4, -0.1], abs=0.06)
    assert naive.coefficients[1] > -0.55


def test_a_forecast_outside_the_grid_holds_for_about_95_runs_in_100():
    random = np.random.default_rng(2)
    outside = Setting(4e-6, 384, 4)
    held = []
    for _ in range(20):
        law = Law.fitted_to([Observation(setting, drawn(random, setting), False) for setting in GRID * 2])
        _, low, high = law.forecast(outside)
        held += [low <= drawn(random, outside) <= high for _ in range(50)]
    assert 0.91 < np.mean(held) < 0.99
