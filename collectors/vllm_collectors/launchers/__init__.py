"""What is particular to the programs that start vLLM."""
