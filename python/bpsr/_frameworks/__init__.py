"""What the frameworks' bindings share. It imports no framework."""
