"""What the database works out ahead, so that a leaderboard or a curve is as quick to read however long it is."""
