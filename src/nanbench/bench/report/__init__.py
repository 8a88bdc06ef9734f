"""Tables, plots and pages, and the files that hold what was measured beside the runs."""
