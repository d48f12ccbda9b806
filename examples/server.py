"""Answer tickets over HTTP with the file that save_and_serve.py wrote. With --lm, the serving install is enough.

python examples/server.py runs/triage.json --lm provider/model
curl localhost:8000 --data '{"ticket": "Where is order 7731?"}'
"""

import argparse
import json
from functools import partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import common
import dspy

from dspy_l2i import load


class Triage(dspy.Module):
    def __init__(self) -> None:
        super().__init__()
        self.read = dspy.Predict("ticket -> answer")

    def forward(self, ticket: str) -> dspy.Prediction:
        return self.read(ticket=ticket)

    async def aforward(self, ticket: str) -> dspy.Prediction:
        return await self.read.acall(ticket=ticket)


def describe_prediction(prediction: dspy.Prediction) -> dict[str, Any]:
    route = getattr(prediction, "l2i_route", None)  # only a router's predictions have one
    return {"answer": prediction.answer, "route": route and route.winner}


class TicketHandler(BaseHTTPRequestHandler):
    """One loaded program serves all threads."""

    def __init__(self, program: dspy.Module, *args: Any) -> None:
        self.program = program
        super().__init__(*args)

    def do_POST(self) -> None:
        try:
            ticket = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["ticket"]
        except (KeyError, TypeError, ValueError):
            self.send_error(HTTPStatus.BAD_REQUEST, "The body must be a JSON object with a ticket")
            return
        try:
            prediction = self.program(ticket=ticket)
        except (dspy.LMError, dspy.AdapterParseError) as error:
            self.send_error(HTTPStatus.BAD_GATEWAY, type(error).__name__)
            return
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(describe_prediction(prediction)).encode())


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", nargs="?", default="runs/triage.json", help="the program (default: %(default)s)")
    parser.add_argument("--lm", metavar="PROVIDER/MODEL", help=f"default: {common.TASK_MODEL}, which needs torch")
    parser.add_argument("--api-base", metavar="URL", help="the URL of --lm, if you serve it yourself")
    parser.add_argument("--port", type=int, default=8000)
    args = parser.parse_args(argv)
    if args.lm:
        endpoint = {"api_base": args.api_base, "model_type": "chat"} if args.api_base else {}
        dspy.configure(lm=dspy.LM(args.lm, **endpoint))  # DSPy's own client, which starts faster than LiteLLM
    elif args.api_base:
        parser.error("--api-base requires --lm")
    else:
        dspy.configure(**common.create_local_settings(common.TASK_MODEL))

    program = load(Triage(), args.path)  # once, at start-up: it also loads and checks the embedder
    with ThreadingHTTPServer(("127.0.0.1", args.port), partial(TicketHandler, program)) as server:
        print(f"Listening on http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()
