"""All that imports ComfyUI. Each package imports only those before it: build, estimate, session, models
and analysis."""
