"""Typed answers about the home. A query changes nothing and starts no scheduler, and a long one takes a `Page`."""
