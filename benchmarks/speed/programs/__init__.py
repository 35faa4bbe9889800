"""What is timed: trials and scripts, which read the clock in their own hooks, and their floors and peers."""
