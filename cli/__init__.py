"""The `stagehand` command."""
