"""Makes the release environment's compiler build for other machines than this one."""

import json
import os
import shutil
import sys
from pathlib import Path

from torch_files import ROOT

PREFIX = Path(sys.prefix)
CMAKE_OPTIONS = {
    "CMAKE_UNITY_BUILD_BATCH_SIZE": "0",
    "OPTSTATE_SELF_CONTAINED": "ON",
    "OPTSTATE_GENERATOR_OPTIMIZATION": "-Os",
}


def _gather_licences() -> None:
    """conda keeps them with its downloads, and FindOrFetch.cmake looks in the prefix."""
    renamed = {"libboost-headers": "boost", "nlohmann_json": "json"}
    for record in PREFIX.glob("conda-meta/*.json"):
        package = json.loads(record.read_text())
        licences = Path(package["extracted_package_dir"], "info/licenses")
        if licences.exists():
            folder = PREFIX / "share/licenses" / renamed.get(package["name"], package["name"])
            shutil.copytree(licences, folder, dirs_exist_ok=True)


def prepare(work: Path) -> dict[str, str]:
    """Returns the variables for a build."""
    _gather_licences()
    # Whatever the old C++ runtime has comes from the user's copy, which PyTorch uses too. Only
    # the rest, such as std::filesystem, is linked in.
    (static,) = PREFIX.glob("lib/gcc/*/*/libstdc++.a")
    shared = work / "old-runtime/lib/libstdc++.so.6"
    (work / "link").mkdir(exist_ok=True)
    (work / "link/libstdc++.so").write_text(f'INPUT("{shared}" "{static}")\n')
    # conda's compiler would write its own prefix into each binary's search path.
    specs = static.with_name("specs")
    specs.write_text(specs.read_text().replace(f"-rpath {PREFIX}/lib", ""))
    small = "-ffunction-sections -fdata-sections"
    linking = "-Wl,--gc-sections,--exclude-libs,ALL,--allow-shlib-undefined"
    return os.environ | {
        "CFLAGS": small,
        "CXXFLAGS": f"{small} -fvisibility-inlines-hidden -ffile-prefix-map={ROOT}=.",
        "LDFLAGS": f"-L{work / 'link'} {linking}",
    }
