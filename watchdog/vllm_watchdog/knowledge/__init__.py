"""What is known about vLLM, its libraries and its devices, as data that is validated when it loads."""
