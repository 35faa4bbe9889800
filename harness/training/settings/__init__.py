"""Decides, after a restore, whether an optimizer's or scheduler's setting keeps its saved value or takes the trial's.

A checkpoint records how the trial built each setting. One that the trial still builds in that way keeps its saved
value, which training may have changed. One that it builds differently takes the new value.
"""
