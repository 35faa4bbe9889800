"""Opens a checkpoint of any layout, and works out its position and which live object each of its parts belongs to."""
