"""The home's one daemon. It moves the machine towards what the store asks for, and keeps nothing that a crash loses."""
