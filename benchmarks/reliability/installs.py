"""Run the last commit's demo as a new user would: by `make demo` in a clone, from a wheel, and from a git URL.

python -m benchmarks.reliability.installs
"""

import shutil
import sys
from pathlib import Path

from tests.support import cases, hosts

UV = Path(sys.executable).with_name("uv")


def main() -> None:
    with hosts.make_short_directory() as directory:
        shell = cases.Shell({"UV_PYTHON_DOWNLOADS": "never"}, cwd=directory)
        shell.execute("git", "clone", "--quiet", cases.ROOT, "clone")
        shell.execute(UV, "build", "--quiet", "--out-dir", "dist", "clone")
        print(f"make demo:\n{shell.execute('make', '-sC', 'clone', 'demo', timeout=3600).stdout}", flush=True)
        shutil.copy(directory / "clone" / "configs" / "demo.toml", directory)
        shutil.rmtree(directory / "clone")
        for name, source in {"wheel": next(directory.glob("dist/*.whl")), "git": f"git+{cases.ROOT.as_uri()}"}.items():
            shell.execute(UV, "venv", "--quiet", "--python", sys.executable, name)
            shell.execute(UV, "pip", "install", "--quiet", "--python", name, source)
            command = [directory / name / "bin" / "lensloop", "run", "demo.toml", "--store", f"{name}.zarr"]
            print(f"From {name}:\n{shell.execute(*command, '--plot', f'{name}.png', timeout=3600).stdout}", flush=True)


if __name__ == "__main__":
    main()
