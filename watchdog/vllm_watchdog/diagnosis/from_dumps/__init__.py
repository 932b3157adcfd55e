"""The verdict on pasted py-spy dumps, by the same blame as the live watchdog's."""
