"""Python stacks, read with py-spy."""
