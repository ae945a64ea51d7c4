"""The clipping, the noise and the accounting that the private strategies and mods share."""
