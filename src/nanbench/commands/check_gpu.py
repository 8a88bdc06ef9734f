"""Check this machine's GPU against the CPU's emulation, and run every recipe on it."""

from argparse import ArgumentParser, Namespace

from nanbench.commands.shared import default_to_one_thread
from nanbench.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    """It takes none."""


def run(options: Namespace) -> int:
    from nanbench.bench.measuring.gpu_checks import checks
    from nanbench.bench.runtime.devices import find_device
    from nanbench.bench.runtime.machine import hardware, versions

    device = find_device()
    if device.type != "cuda":
        raise InputError("torch sees no GPU here, so there is nothing to check.")
    default_to_one_thread()
    print(hardware(device), *(f"{name} {version}" for name, version in versions().items()), sep=", ")
    failed = 0
    for check in checks(device):
        failed += not check.holds
        print(check, flush=True)
    print(f"{failed} check(s) failed." if failed else "Every check holds.")
    return int(bool(failed))
