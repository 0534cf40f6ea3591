"""Git repositories that stand in for the dependencies' makers, from Debian's source packages."""

import re
import shutil
from pathlib import Path

from conftest import run

SOURCE_PACKAGES = {
    "flatbuffers": "flatbuffers",
    "libdeflate": "libdeflate",
    "zlib": "zlib",
    "zstd": "libzstd",
    "xxhash": "xxhash",
    "json": "nlohmann-json3",
    "cli11": "cli11",
    "fmt": "fmtlib",
}
NAMES = [*SOURCE_PACKAGES, "hana", "pfr"]


def apt_with_sources(folder):
    """apt-get, with the system's mirror and package lists of its own."""
    targets = run("apt-get", "indextargets", "--format", "$(ORIGIN) $(REPO_URI) $(RELEASE)")
    mirror = re.search(r"^Debian (\S+ [a-z]+)$", targets, re.MULTILINE)[1]
    (folder / "lists/partial").mkdir(parents=True)
    (folder / "sources.list").write_text(f"deb-src {mirror} main\n")
    places = {"Etc::SourceList": "sources.list", "Etc::SourceParts": "none"}
    places |= {"State::Lists": "lists", "Cache": "cache"}
    apt = ["apt-get", *(f"-oDir::{key}={folder / name}" for key, name in places.items())]
    run(*apt, "update")
    return apt


def local_repositories(folder):
    """Returns the CMake options that pin each dependency to a commit of one of them."""
    folder = folder.resolve()
    apt = apt_with_sources(folder)
    trees = {"hana": folder / "hana"}
    shutil.copytree("/usr/include/boost/hana", folder / "hana/include/boost/hana")
    for name, package in SOURCE_PACKAGES.items():
        (folder / name).mkdir()
        run(*apt, "source", package, cwd=folder / name)
        (trees[name],) = filter(Path.is_dir, (folder / name).iterdir())
    options = []
    for name, tree in trees.items():
        git = ["git", "-C", tree, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        run(*git, "init")
        run(*git, "add", "--all", "--force")
        run(*git, "commit", "--quiet", "--message=The pinned commit")
        pinned = run(*git, "rev-parse", "HEAD").strip()
        run(*git, "rm", "-r", "--quiet", ".")
        run(*git, "commit", "--quiet", "--message=A later one, which would not build")
        prefix = f"-DOPTSTATE_{name.upper()}"
        options += [f"{prefix}_REPOSITORY={tree.as_uri()}", f"{prefix}_COMMIT={pinned}"]
    return options
