"""Where a run runs: devices, ranks, the machine, and the pack for a bare node."""
