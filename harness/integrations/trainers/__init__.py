"""Attaches to other libraries' trainers in an unchanged script. Only these folders use their private names."""
