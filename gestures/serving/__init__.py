"""Serves trained models over HTTP and WebSocket. `http` and `streaming` do not import Ray."""
