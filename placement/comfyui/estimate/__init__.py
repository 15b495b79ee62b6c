"""From the shapes of a pass to its working memory and operations."""
