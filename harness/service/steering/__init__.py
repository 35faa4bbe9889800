"""Commands for a face that has no shell of the user's behind it, and so acts with what the experiment has itself."""
