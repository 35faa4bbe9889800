"""Which trial runs where, and the record of what happened. Imports no torch."""
