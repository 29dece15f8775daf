"""A stand-in for `vllm serve`, on transformers and PEFT. It has vLLM's traps too, and shares no code with solorl."""

import argparse
import copy
import json
import socket
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import peft
import torch
import transformers

FLAGS = argparse.ArgumentParser()
FLAGS.add_argument("--enable-lora", action="store_true")
FLAGS.add_argument("--max-lora-rank", type=int, default=16)
FLAGS.add_argument("--max-model-len", type=int, default=2048)
FLAGS.add_argument("--logprobs-mode", default="raw_logprobs")
FLAGS.add_argument("--api-key")


class Refused(Exception):
    """With a status and a message."""


class Engine:
    def __init__(self, name, flags):
        self.name, self.flags = name, FLAGS.parse_args(flags)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.adapters, self.cache, self.lock = {}, {}, threading.Lock()

    def answer(self, path, body):
        routes = {"/health": dict, "/v1/models": self.models, "/v1/completions": self.complete}
        if self.flags.enable_lora:
            routes |= {"/v1/load_lora_adapter": self.load, "/v1/unload_lora_adapter": self.unload}
        if path not in routes:
            raise Refused(404, "Not Found")
        with self.lock, torch.no_grad():
            return routes[path](**body)

    def models(self):
        base = {"id": self.name, "root": self.name, "max_model_len": self.flags.max_model_len}
        return {"data": [base, *({"id": name, "root": path} for name, path in self.adapters.items())]}

    def load(self, lora_name, lora_path):
        if lora_name in self.adapters:
            raise Refused(400, f"The lora adapter '{lora_name}' has already been loaded.")
        if not (Path(lora_path).is_absolute() and Path(lora_path).is_dir()):
            raise Refused(404, f"Loading lora {lora_name} failed: No adapter found for {lora_path}")
        if (rank := peft.LoraConfig.from_pretrained(lora_path).r) > self.flags.max_lora_rank:
            raise Refused(500, f"LoRA rank {rank} is greater than max_lora_rank {self.flags.max_lora_rank}.")
        if (lora_name, lora_path) not in self.cache:  # as the prefix cache, it outlives an unload
            try:
                self.cache[lora_name, lora_path] = self.adapted(lora_path)
            except RuntimeError as error:
                raise Refused(500, str(error)) from None
        self.adapters[lora_name] = lora_path
        return "Success"

    def adapted(self, folder):
        return peft.PeftModel.from_pretrained(copy.deepcopy(self.model), folder).merge_and_unload()

    def unload(self, lora_name):
        if not self.adapters.pop(lora_name, None):
            raise Refused(404, f"The lora adapter '{lora_name}' cannot be found.")
        return "Success"

    def complete(self, model, prompt, seed, max_tokens=16, stop=(), stop_token_ids=(), **asked):
        if model != self.name and model not in self.adapters:
            raise Refused(404, f"The model `{model}` does not exist.")
        if max(prompt) >= self.model.config.vocab_size:
            raise Refused(400, f"Token id {max(prompt)} is out of vocabulary")
        if len(stop) > 4 or len(prompt) >= self.flags.max_model_len:
            raise Refused(400, "Too long")
        if "prompt_logprobs" in asked:
            raise Refused(500, "EngineCore encountered an issue.")
        policy = self.cache[model, self.adapters[model]] if model in self.adapters else self.model
        defaults, random = self.model.generation_config, torch.Generator().manual_seed(seed)
        temperature, top_k = asked.get("temperature", defaults.temperature), asked.get("top_k", defaults.top_k)
        stop_ids = [*stop_token_ids, *([] if asked.get("ignore_eos") else [defaults.eos_token_id])]
        ids, logprobs, reason = [], [], "length"
        for _ in range(min(max_tokens, self.flags.max_model_len - len(prompt))):
            raw = policy(torch.tensor([prompt + ids]), use_cache=False).logits[0, -1]
            processed = raw / (temperature or 1)
            if top_k:
                processed = processed.masked_fill(processed < processed.topk(top_k).values[-1], -torch.inf)
            ids.append(
                int(torch.multinomial(processed.softmax(-1), 1, generator=random) if temperature else raw.argmax())
            )
            reported = processed if self.flags.logprobs_mode == "processed_logprobs" else raw
            logprobs.append(reported.log_softmax(-1)[ids[-1]].item())
            if ids[-1] in stop_ids or any(text in self.tokenizer.decode(ids) for text in stop):
                reason = "stop"
                break
        choice = {"finish_reason": reason, "logprobs": {"token_logprobs": logprobs} if "logprobs" in asked else None}
        choice["token_ids"] = ids if asked.get("return_token_ids") else None
        return {"choices": [choice]}


class _Listener(ThreadingHTTPServer):
    request_queue_size = 1024

    def handle_error(self, request, address):
        """A client that has hung up is no fault."""


class StandIn:
    """It keeps its port from one start to the next. `before` sees each request, and may wait or raise `Refused`."""

    def __init__(self):
        self.port, self.listener, self.sockets = 0, None, []
        self.before, self.seconds = lambda path, body: None, 0.0

    def start(self, model, *flags):
        self.engine, standin = Engine(model, flags), self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                standin.sockets.append(self.connection)
                body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
                try:
                    status, answer = 200, standin.answer(self.path, body, self.headers.get("Authorization"))
                except Refused as error:
                    status, answer = error.args[0], {"error": {"message": error.args[1]}}
                data = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
                self.send_response_only(status)
                self.send_header("Content-Length", str(len(data)))
                self.end_headers()
                self.wfile.write(data)

            do_GET = do_POST

        self.listener = _Listener(("127.0.0.1", self.port), Handler)
        self.port = self.listener.server_port
        self.url = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self.listener.serve_forever, args=[0.01], daemon=True).start()
        return self

    def answer(self, path, body, authorization):
        """A completion takes at least `seconds`, as on a device of its own."""
        engine, due = self.engine, time.monotonic() + self.seconds * (path == "/v1/completions")
        if engine.flags.api_key and authorization != f"Bearer {engine.flags.api_key}":
            raise Refused(401, "Unauthorized")
        self.before(path, body)
        answer = engine.answer(path, body)
        time.sleep(max(0, due - time.monotonic()))
        return answer

    def kill(self):
        if listener := self.listener:
            self.listener = None
            listener.shutdown()
            listener.server_close()
        while self.sockets:
            with suppress(OSError):
                self.sockets.pop().shutdown(socket.SHUT_RDWR)
