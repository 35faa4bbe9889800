"""What is done with a finished checkpoint: scoring it, averaging it with others, and exporting it.

A checkpoint is named by its path or URL, so none of these but the evaluation needs the database.
"""
