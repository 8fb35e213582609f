"""Records a release for the compatibility tests: python tests/compatibility/record.py CHECKOUT

It runs the code in CHECKOUT, and writes to a folder here that is named for that release's version.
"""

import gzip
import json
import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path


def write_surface(path, surface):
    """One name a line, so that a difference is easy to read."""
    lines = (f"{json.dumps(name)}: {json.dumps(traits)}" for name, traits in surface.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record(checkout, folder, scratch):
    import samples
    import surface

    from tandem_client import Client
    from tests.support import services, tiny

    assert Path(surface.tandem.__file__).is_relative_to(checkout), "another Tandem is being imported"
    write_surface(folder / "schema.json", surface.schema())
    write_surface(folder / "python.json", surface.python_names())
    write_surface(folder / "commands.json", surface.commands())
    (folder / "tokenizer.json").write_text(tiny.byte_level_tokenizer().backend_tokenizer.to_str() + "\n")

    for name, prompts in samples.PROMPTS.items():
        model = tiny.save_tiny(name, scratch / name) if name in samples.TINY else name
        with samples.serve(model) as server, Client(server) as client:
            for kind, arguments in prompts.items():
                stored = client.preprocess(**arguments).SerializeToString(deterministic=True)
                (folder / f"inputs-{kind}.pb.gz").write_bytes(gzip.compress(stored, mtime=0))
            if name == "llama":
                write_surface(folder / "routes.json", surface.routes(server))
                write_surface(folder / "metrics.json", surface.metrics(server.metrics_url))
                flags = services.as_flags(target=server, requests=3, prompt_tokens=8, max_new_tokens=4, json=True)
                result = subprocess.check_output([*services.TANDEM, "loadtest", *flags], text=True)
                (folder / "loadtest.json").write_text(result.replace(str(model), name))


def main(checkout):
    version = tomllib.loads((checkout / "pyproject.toml").read_text())["project"]["version"]
    folder = Path(__file__).resolve().with_name(version)
    folder.mkdir(exist_ok=True)
    # Both this process and the services that it starts must import the release.
    roots = [str(checkout), str(checkout / "clients/python")]
    sys.path[:0] = roots
    os.environ["PYTHONPATH"] = os.pathsep.join(roots)
    os.chdir(checkout)
    with tempfile.TemporaryDirectory() as scratch:
        record(checkout, folder, Path(scratch))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
