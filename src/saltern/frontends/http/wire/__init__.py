"""Connections, bodies, keys and errors: what a request passes on its way to a route."""
