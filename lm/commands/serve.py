"""Serve a model over HTTP, to any program that can talk to OpenAI's API."""

import argparse
import os
import socket
from pathlib import Path

import lm
from lm.commands import add_model_arguments, chosen_run
from lm.console import one_line, say
from lm.errors import UserError, import_extra, require

KEY_VARIABLE = "LM_API_KEY"
SECONDS_TO_FINISH = 1  # for the replies that are under way at Ctrl-C


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model_arguments(parser)
    add("--port", type=int, default=8000, metavar="N", help="the port to listen on; 0 takes a free one (default 8000)")
    add(
        "--host",
        default="127.0.0.1",
        metavar="H",
        help="the address to listen on; only this machine can reach the default, 127.0.0.1, and others need an API key",
    )
    add(
        "--api-key",
        metavar="KEY",
        help=f"the key that clients must send (default: ${KEY_VARIABLE}, which other users of the machine cannot see)",
    )
    add("--name", help="the name by which clients ask for the model (default: the name of its folder)")
    add("--best-of", type=int, default=1, metavar="N", help="write N replies to each request, and send the best one")


def run(args: argparse.Namespace) -> None:
    require(0 <= args.port < 2**16, "--port", args.port, "from 0 to 65535")
    require(args.name != "", "--name", args.name, "at least one character long")
    path = chosen_run(args)
    uvicorn = import_extra("uvicorn", "serve")
    import_extra("starlette", "serve")
    from lm.inference.generation import Sampling
    from lm.inference.openai_api import ServedModel
    from lm.inference.server import Server, is_loopback

    Sampling(best_of=args.best_of)  # a bad number is refused now, and not in every request
    api_key = args.api_key or os.environ.get(KEY_VARIABLE)
    if not (api_key or is_loopback(args.host)):
        raise UserError(
            f"With --host {args.host}, other machines could use the model, so it needs an API key. "
            f"Set {KEY_VARIABLE} to a long random word, or give --api-key."
        )
    model = lm.load(path, args.device, args.plugins)
    served = ServedModel(model, args.name or Path(path).resolve().name, args.best_of)
    with _listen(args.host, args.port) as listener:
        host = f"[{args.host}]" if ":" in args.host else args.host
        say(f"Serving {one_line(served.name)} at http://{host}:{listener.getsockname()[1]}/v1. Ctrl-C stops it.")
        if model.roles:
            say(f"{model.roles.describe()} For another speaker, ask for the model {one_line(served.name)}:SPEAKER.")
        options = {"access_log": False, "log_level": "critical", "timeout_graceful_shutdown": SECONDS_TO_FINISH}
        uvicorn.Server(uvicorn.Config(Server(served, api_key).app, lifespan="off", ws="none", **options)).run(
            [listener]
        )


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, UnicodeError, TypeError) as error:
        raise UserError(f"Cannot listen on {host}:{port} ({error}). Choose another --port or --host.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Otherwise a reply's body waits for 40 ms.
    return listener
