"""Writes forecast.json from the fitted runs of the scaling suite, before any run that tests it is published."""

import sys
from pathlib import Path

from evidence import Evidence
from scaling import FORECAST_FILE, REPORTERS, TESTED, role_of
from scaling_law import Law, Observation

from nanbench.files import write_json

RESULTS = Path(__file__).parent


def main() -> None:
    runs = Evidence.read(RESULTS).scaling
    if any(role_of(run) in TESTED for run in runs):
        sys.exit("nanbench: a run that tests the forecast is published already, so it is too late to make one.")
    fitted = [run for run in runs if role_of(run) == "fitted"]
    law = Law.fitted_to(list(map(Observation.of, fitted)))
    settings = TESTED | {"the reporter's": REPORTERS}
    forecasts = [
        {"name": name, **setting._asdict(), **law.forecast(setting)._asdict()} for name, setting in settings.items()
    ]
    stored = {
        "format": 1,
        "about": "The update of the first forward overflow in fp16, with a 95% interval for one run.",
        "exponents": law.exponents(),
        "forecasts": forecasts,
        "fitted_on": sorted(run.key for run in fitted),
    }
    write_json(RESULTS / FORECAST_FILE, stored)


if __name__ == "__main__":
    main()
