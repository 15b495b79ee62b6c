"""The share of stages with a known size in ComfyUI's official templates, once they are converted.

It needs a ComfyUI that has the templates' families, such as 0.33. Every file is a stand-in.
"""

import argparse
import json
import re
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from testbed import benchmarking, comfyui, environment

TARGET = 0.95


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--causes", action="store_true", help="also list where sizes are lost")
    parser.add_argument("--only", default="", help="a pattern for the templates' names")
    options = parser.parse_args()
    environment.enter()
    comfyui.import_comfyui(comfyui.locate(), ["--cpu"])
    from comfy_cli.workflow_to_api import convert_ui_to_api

    from testbed.server import ComfyServer
    from testbed.template_stand_ins import use_stand_ins, write_stand_ins
    from testbed.templates import STOCK_LOADER, local_templates

    machine = json.loads((comfyui.ROOT / "tests" / "machines" / "one-24gb.json").read_bytes())
    counts: Counter[str] = Counter()
    with benchmarking.models_folder(None) as base:
        write_stand_ins(base)
        with ComfyServer(base, ["--cpu"], env={"TESTBED_PLAN_SECONDS": "600"}) as server:
            described = server.get("/object_info")
            for name, workflow in local_templates().items():
                if not re.search(options.only, name):
                    continue
                answer = server.post("/stagehand/convert", {"prompt": convert_ui_to_api(workflow, described)})
                prompt = answer["prompt"]
                classes = {node["class_type"] for node in prompt.values()}
                if classes - described.keys() or any(map(STOCK_LOADER.fullmatch, classes)):
                    counts["left out"] += 1
                    continue
                use_stand_ins(prompt)
                request = {"prompt": prompt, "machine": machine, "advice": False}
                plan = server.post("/stagehand/analyze", request)["placement_plan"]
                stages = [each for each in plan["stages"] if each["kind"] != "data"]
                # A stand-in's latent that its VAE refuses leaves no stage, and counts as an unknown one.
                stages += [
                    {"estimate": "unknown"} for each in plan["blockers"] if each["code"] == "wrong_vae"
                ]
                unknown = sum(each["estimate"] == "unknown" for each in stages)
                counts.update(
                    templates=1, whole=not unknown and plan["valid"], stages=len(stages), unknown=unknown
                )
                findings = [
                    *plan["blockers"],
                    *(each for each in plan["warnings"] if each["code"] == "unknown_size"),
                ]
                if unknown and options.causes:
                    print(
                        f"{name}: {unknown} unknown.",
                        *(f"  {each['message']:.200}" for each in findings[:3]),
                        sep="\n",
                    )
    share = 1 - counts["unknown"] / counts["stages"]
    print(f"\n{counts['templates']} templates convert and have all their nodes; {counts['left out']} do not.")
    print(f"{counts['whole']} have no unknown stage. Of {counts['stages']} stages, {share:.1%} are known.")
    return benchmarking.verdict({f"at least {TARGET:.0%} of stages have a known size": share >= TARGET})


if __name__ == "__main__":
    sys.exit(main())
