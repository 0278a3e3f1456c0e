"""Lets PyPI's PyTorch run on the CPU without the gigabytes of CUDA libraries that it links to.

Run it with the Python that has PyTorch, installed with --no-deps. It builds a placeholder for each
such library, in which every function returns CUDA's error for a missing device.
"""

import re
import subprocess
import sysconfig
import tempfile
from pathlib import Path

NO_DEVICE = 100
NVIDIA = "(?:cu|nccl|nv)"  # how the names of its libraries and functions start
FOLDER = Path(sysconfig.get_path("platlib"), "torch", "lib")


def objdump(option: str) -> str:
    return subprocess.check_output(["objdump", option, *FOLDER.glob("lib[ct]*.so")], text=True)


def definition(function: str) -> str:
    if function.endswith(("ErrorString", "ErrorName")):
        return f'const char *{function}(void) {{ return "no device"; }}\n'
    return f"int {function}(void) {{ return {NO_DEVICE}; }}\n"


def build(library: str, functions: set[str], version: str) -> None:
    with tempfile.TemporaryDirectory() as work:
        source, script = Path(work, "functions.c"), Path(work, "versions")
        source.write_text("".join(map(definition, functions)))
        script.write_text(f"{version} {{ global: *; }};")
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{library},--version-script,{script}"]
        subprocess.run(["cc", *flags, "-o", str(FOLDER / library), str(source)], check=True)


def main() -> None:
    headers = objdump("--private-headers")
    versions = dict(re.findall(r"required from (\S+):\n.* (\S+)\n", headers))
    undefined = set(re.findall(r"\*UND\*\s+0+\s+(?:\((\S+)\)|Base)?\s*(\w+)\n", objdump("-T")))
    for library in set(re.findall(rf"NEEDED\s+(lib{NVIDIA}\S+)", headers)) - {"libcuda.so.1"}:
        if version := versions.get(library):
            build(library, {name for of, name in undefined if of == version}, version)
        else:  # Nothing says which library has a function without a version, so each has them all.
            build(
                library, {name for of, name in undefined if not of and re.match(NVIDIA, name)}, ""
            )


if __name__ == "__main__":
    main()
