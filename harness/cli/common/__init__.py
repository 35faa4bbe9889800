"""What the commands share: their groups, their options, and the connection to the home."""
