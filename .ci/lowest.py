"""Prints the lowest release that pyproject.toml admits of each light dependency, as pip's requirements."""

import re
import tomllib
from pathlib import Path

# These take long to install, or come with torch and transformers, which set their bounds.
HEAVY = {"huggingface-hub", "numpy", "peft", "pyarrow", "safetensors", "scipy", "torch", "transformers"}
HEAVY |= {"httpx2", "latex2sympy2_extended", "math-verify", "sympy", "tokenizers"}

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
for requirement in project["dependencies"]:
    name, lowest = re.match(r"([\w-]+)>=([\w.]+)", requirement).groups()
    if name not in HEAVY:
        print(f"{name}=={lowest}")
