"""Serve with the engine on a thread of the HTTP process, for `split.py` to compare against."""

import gc

import uvicorn

from benchmarks.shared.arguments import common_parser
from benchmarks.shared.contenders import QUANTIZATIONS
from saltern import LLM
from saltern.frontends.http import ServerContext, create_app


def main() -> None:
    parser = common_parser("peers.one_process", __doc__, bits=[16])
    parser.add_argument("--host", required=True)
    parser.add_argument("--port", type=int, required=True)
    given = parser.parse_args()
    (bits,) = given.bits
    with LLM(
        given.model,
        device="cpu",
        threads=given.threads,
        quantization=QUANTIZATIONS[bits],
        speculative="none",
    ) as llm:
        app = create_app(ServerContext(model=llm.served))
        gc.freeze()
        uvicorn.run(app, host=given.host, port=given.port, access_log=False)


if __name__ == "__main__":
    main()
