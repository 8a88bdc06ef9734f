"""Changes that mend a step. Each can be printed, stored, applied and undone."""
