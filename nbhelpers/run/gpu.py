"""Which parts of the Vulkan stack a process had loaded."""

import re

# Android's drivers, then Mesa's and the desktop vendors'.
DRIVER = re.compile(
    r"(vulkan\.[\w.-]+|libGLES_mali|libmali|libVK_IMG|libvulkan_\w+|libGLX_nvidia|amdvlk\d*)\.so"
)
SOFTWARE_DRIVER = re.compile(r"lvp|swiftshader|pastel")


def vulkan_libraries(maps: str) -> dict[str, str]:
    """The `loader` and the `drivers` in the text of /proc/PID/maps, where it has them."""
    names = {line.rpartition("/")[2].strip() for line in maps.splitlines() if "/" in line}
    loaders = sorted(name for name in names if name.startswith("libvulkan.so"))
    drivers = sorted(
        f"{name} (software, not a GPU)" if SOFTWARE_DRIVER.search(name) else name
        for name in names
        if DRIVER.match(name)
    )
    found = {"loader": ", ".join(loaders), "drivers": ", ".join(drivers)}
    return {part: names for part, names in found.items() if names}


def evidence(libraries: dict[str, str], shaders: int | None, on_gpu: bool) -> dict[str, str]:
    """The first two claims about a GPU run, in words. `shaders` is None when nothing traced."""
    if not on_gpu:
        return {"GPU": "not used: this is the XNNPACK file, on the CPU"}
    unseen = "not seen while the runner lived"
    traced = "unknown: this runner cannot trace" if shaders is None else f"{shaders:,} dispatches"
    return {
        "Vulkan loader": libraries.get("loader", unseen),
        "Vulkan driver": libraries.get("drivers", unseen),
        "shaders in a short trace": traced,
    }
