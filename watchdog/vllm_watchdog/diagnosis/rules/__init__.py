"""The rules that open an incident. order.py lists them."""
