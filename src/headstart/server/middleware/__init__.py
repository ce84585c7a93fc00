"""What every request passes before it reaches a route, whatever its protocol."""
