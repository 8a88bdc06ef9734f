"""Where a non-finite value was born, why, and what removes it. Imports only torch and the standard library."""
