"""The files by which Linux describes a container's memory."""

from comfyui_stagehand.placement.devices import cgroups
from comfyui_stagehand.placement.units import GIB

V2 = {"proc/self/cgroup": "0::/pod/box\n", "proc/self/mountinfo": "1 0 0:1 / /cg rw - cgroup2 none rw\n"}
V1_MOUNT = "1 0 0:1 {} /my\\040cg rw - cgroup none rw,memory\n2 0 0:2 / /cpu rw - cgroup none rw,cpu\n"


def v2(folder, limit, used=0, cache=0):
    stat = f"anon 5\ninactive_file {cache * GIB // 2}\nactive_file {cache * GIB // 2}\n"
    files = {"max": limit if limit == "max" else int(limit * GIB), "current": int(used * GIB), "stat": stat}
    return {f"{folder}/memory.{name}": f"{text}" for name, text in files.items()}


def v1(folder, limit, used, cache=0, above=1 << 33):
    stat = f"total_inactive_file {cache * GIB}\nhierarchical_memory_limit {above * GIB}\n"
    files = {"limit_in_bytes": limit * GIB, "usage_in_bytes": used * GIB, "stat": stat}
    return {f"{folder}/memory.{name}": f"{text}" for name, text in files.items()}


def in_v1(mounted):
    return {
        "proc/self/cgroup": "5:cpu:/x\n4:memory:/pod/box\n",
        "proc/self/mountinfo": V1_MOUNT.format(mounted),
    }


def enter_container(monkeypatch, root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    monkeypatch.setattr(cgroups, "ROOT", root)
