"""Running a model's unchanged code over slices of its tokens."""
