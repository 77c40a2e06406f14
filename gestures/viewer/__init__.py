"""Renders motion as an HTML page, an MP4 video or the server's playground."""
