"""All that reads a user's words: settings, overrides, TOML and units."""
