"""Builds a web page that finds the speech in a sound file with Silero VAD, and serves it.

    pip download --no-deps silero-vad==6.2.0
    unzip -j silero_vad-6.2.0-*.whl '*/silero_vad.onnx'
    python examples/browser_vad.py silero_vad.onnx

The page is browser_vad.html. With `--export FOLDER`, this writes it for any other server.
"""

import argparse
import shutil
import tempfile
from contextlib import suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import roulade


def build(model: str, folder: Path) -> None:
    detector = roulade.compile(
        model,
        shapes={"input": (1, 576), "state": (2, 1, 128)},
        constants={"sr": 16000},
        state={"state": "stateN"},
        target="wasm32",
    )
    folder.mkdir(parents=True, exist_ok=True)
    detector.export(folder / "vad.wasm")
    shutil.copy(Path(__file__).with_suffix(".html"), folder / "index.html")


def serve(folder: str, port: int) -> None:
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", port), handler) as server, suppress(KeyboardInterrupt):
        print(f"Open http://127.0.0.1:{server.server_port}/", flush=True)
        server.serve_forever()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--port", type=int, default=0, help="by default, any that is free")
    parser.add_argument("--export", type=Path, metavar="FOLDER")
    options = parser.parse_args()
    if options.export:
        return build(options.model, options.export)
    with tempfile.TemporaryDirectory() as folder:
        build(options.model, Path(folder))
        serve(folder, options.port)


if __name__ == "__main__":
    main()
