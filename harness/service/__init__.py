"""The only door to the platform, for the command line, the client and `compat`.

Queries (`queries/`) and commands (the rest) are functions whose first argument is the store. A caller never holds one:
it passes the function to `Connection.query` or to `Connection.command`.
"""
