"""Compiles as a program that uses optstate does."""

import json
import shlex

from conftest import BUILD, run


def run_compiler(*arguments, status=0, compiler=None):
    commands = json.loads((BUILD / "compile_commands.json").read_text())
    words = shlex.split(next(c for c in commands if "demo_trainer.dir" in c["command"])["command"])
    includes = [w for w in words if w.startswith("-I")]
    includes += [f"-isystem{words[i + 1]}" for i, w in enumerate(words) if w == "-isystem"]
    strict = ["-std=gnu++20", "-Wall", "-Wextra", "-Werror", "-I."]
    return run(compiler or words[0], *strict, *includes, *arguments, status=status)
