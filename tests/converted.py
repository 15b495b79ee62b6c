"""Comparing converted graphs."""


def unnumbered(prompt, kept_ids):
    """The nodes with those ids. The others, whose ids are arbitrary, are spelt out in each link."""

    def spelt(node_id):
        inputs = {
            name: value(each)
            for name, each in prompt[node_id]["inputs"].items()
            if DEFAULTS.get(name, ...) != each and (name, each) != ("device", "default")
        }
        return prompt[node_id]["class_type"], inputs

    def value(given):
        is_added = isinstance(given, list) and len(given) == 2 and given[0] in prompt.keys() - kept_ids
        return (spelt(given[0]), given[1]) if is_added else given

    # Which role's Loader takes a checkpoint's id depends on the links that the format shows.
    kept_ids = {each for each in kept_ids if prompt[each]["class_type"] != "StagehandLoader"}
    return {each: spelt(each) for each in kept_ids}


# Optional inputs, which the editor sends and API graphs may leave out.
DEFAULTS = {
    "label": "", "negative": "", "tiling": "auto", "device": "auto", "tile_size": 0, "overlap": 64,
    "temporal_size": 64, "temporal_overlap": 8, "slicing": "auto",
}  # fmt: skip
