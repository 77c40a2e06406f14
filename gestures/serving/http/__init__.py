"""The HTTP API: routes, authentication, and the generation of files from recordings."""
