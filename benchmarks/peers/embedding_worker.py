"""Embeds texts with a peer, in that peer's own environment. It imports nothing of saltern.

The first line of input is the texts, and is answered once the peers are warm. Each later line names
a peer and a batch size, and the answer is a line with the time taken and the vectors.
"""

import base64
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime
import torch
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer

Embed = Callable[[list[str], int], Any]


def sentence_transformers(folder: str, threads: int) -> Embed:
    torch.set_num_threads(threads)
    model = SentenceTransformer(folder, device="cpu")
    return lambda texts, batch: model.encode(texts, batch_size=batch)  # it sorts by length


def onnx_runtime(folder: str, graph: str, threads: int) -> Embed:
    """Mean pooling, over batches that are sorted by their exact length in tokens."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokenizer.no_padding()
    tokenizer.no_truncation()

    def embed(texts: list[str], batch: int) -> Any:
        tokens = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        order = np.argsort([len(each) for each in tokens])
        sums = []
        for start in range(0, len(order), batch):
            rows = [tokens[index] for index in order[start : start + batch]]
            ids, mask, types = np.zeros((3, len(rows), len(rows[-1])), np.int64)
            for number, row in enumerate(rows):
                ids[number, : len(row)], mask[number, : len(row)] = row, 1
            feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}
            sums.append((mask[:, None].astype(np.float32) @ session.run(None, feed)[0])[:, 0])
        vectors = np.concatenate(sums)[np.argsort(order)]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed


def main(folder: str, graph: str, threads: int) -> None:
    onnxruntime.disable_telemetry_events()
    peers = {
        "sentence-transformers": sentence_transformers(folder, threads),
        "ONNX Runtime": onnx_runtime(folder, graph, threads),
    }
    texts = json.loads(input())
    for embed in peers.values():
        embed(texts[:32], 16)
    print(json.dumps("ready"), flush=True)
    for line in sys.stdin:
        name, batch = json.loads(line)
        start = time.perf_counter()
        vectors = peers[name](texts, batch)
        wall_s = time.perf_counter() - start
        print(json.dumps([wall_s, base64.b64encode(vectors.tobytes()).decode()]), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
