"""What an operator may ask of an engine or a router, and how the commands get there."""
