"""One module for each system. Each defines `Model`, a `System`."""
