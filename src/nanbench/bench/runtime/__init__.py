"""Where a cell runs: devices, ranks, the machine, and the pack for a bare node."""
