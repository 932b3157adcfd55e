"""A simulated accelerator. It computes nothing, and copies only what makes a GPU hard to observe."""
