"""How each kind of live object gives up its state, and is matched against saved state and given it back."""
