"""Running torch code on shapes alone."""
