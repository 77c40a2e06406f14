"""The WebSocket API: its protocol, and the scheduling of a replica's live streams."""
