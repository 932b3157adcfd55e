"""Makes text safe to keep and to show. It lies below everything that handles text."""
