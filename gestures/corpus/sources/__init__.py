"""Discovery and download of source recordings: BEAT, BEAT2 and plain directories."""
