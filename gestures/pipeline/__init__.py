"""One request, from audio and words to an output file. The CLI, jobs and HTTP share it."""
