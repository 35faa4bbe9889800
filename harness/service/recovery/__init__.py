"""Brings the database back in line with the home's folders after it was lost or replaced, or the home was moved."""
