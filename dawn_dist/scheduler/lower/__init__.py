"""The one job of `dawn lower`: what it is asked, and its way through the passes."""
