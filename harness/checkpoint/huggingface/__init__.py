"""Models of transformers and PEFT, whose files have other names for the weights than their state dicts.

Neither library is imported before the user's code has done so, since no model can be theirs until then.
"""
