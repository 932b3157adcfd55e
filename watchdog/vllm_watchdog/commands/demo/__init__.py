"""A stand-in for vLLM that hangs on cue."""
