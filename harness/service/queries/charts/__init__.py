"""The figures behind charts."""
