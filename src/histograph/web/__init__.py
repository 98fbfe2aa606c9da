"""The viewer: a local web app over the same calls as the commands."""
