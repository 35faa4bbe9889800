"""What gives a script's own training loop metrics, checkpoints, pauses and an exact resume.

`harness.Loop` and the attached trainers are all built on it. The script owns the loop, and calls `Attachment.at_point`
wherever a checkpoint could be resumed from.
"""
