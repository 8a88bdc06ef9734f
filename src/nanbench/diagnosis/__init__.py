"""Where a non-finite value was born, why, and what cures it. Imports only torch and the standard library."""
