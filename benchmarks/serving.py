"""Tokens per second and errors with 1 and 32 clients: `rewardline serve`, then `transformers serve` on the export.

Run it in a finished workspace. `transformers serve` needs `pip install "transformers[serving]"`.
"""

import json
import os
import socket
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import workloads


def measure(name, command, model, contents, args):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], stdout=subprocess.DEVNULL)
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, timeout=300)

    def ask(content):
        try:
            messages = [{"role": "user", "content": content}]
            return client.chat.completions.create(
                model=model, messages=messages, temperature=0, max_tokens=args.new_tokens
            ).usage.completion_tokens
        except openai.OpenAIError:
            return None

    results = {}
    try:
        for _ in range(180):
            if ask(contents[-1]) or server.poll() is not None:
                break
            time.sleep(1)
        for clients, requests in ((1, 3), (32, 32)):
            started = time.perf_counter()
            with ThreadPoolExecutor(clients) as pool:
                counts = list(pool.map(ask, contents[:requests]))
            results[f"{name}_{clients}_tokens_per_s"] = sum(filter(None, counts)) / (time.perf_counter() - started)
            results[f"{name}_{clients}_errors"] = counts.count(None)
    finally:
        server.kill()
        server.wait()
    return results


if __name__ == "__main__":
    parser = workloads.parser(__doc__)
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--stock-options", default="--dtype bfloat16")
    args = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    with tempfile.TemporaryDirectory() as merged:
        subprocess.run(["rewardline", "export", merged, "--adapter", "grpo"], check=True)
        template = json.loads(Path(merged, "prompt.json").read_text())["messages"][-1]["content"]
        contents = [template.replace("{question}", example.question) for example in workloads.gsm8k(args, "test")[:64]]
        sides = {
            "ours": (["rewardline", "serve", "grpo"], "grpo"),
            "stock": (["transformers", "serve", merged, *args.stock_options.split()], merged),
        }
        workloads.report(
            {k: v for side in args.sides.split(",") for k, v in measure(side, *sides[side], contents, args).items()}
        )
