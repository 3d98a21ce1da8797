"""The sampler over the model's own forward pass: it serves every architecture, and is the fast one's oracle."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import groupby

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from rewardline.engine.fused_attention import fused_attention
from rewardline.sampling.base import Continuation, Demand, Sampler
from rewardline.sampling.draw import draw

Method = Callable[[list[Continuation]], None]
# The mean gap in log-probability that rounding may cause.
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.2}
log = logging.getLogger(__name__)


class PlainSampler(Sampler):
    def prepare(self, demand: Demand) -> int:
        self.rows: list[Continuation] = []
        per_token = 2 * (self.shape.cache_values_per_token + 2 * self.shape.intermediate) * self.hardware.dtype.itemsize
        self.capacity = min(64, self.memory // (per_token * (demand.prompt_tokens + demand.new_tokens)))
        return self.capacity

    def release(self, row: Continuation) -> None:
        if row in self.rows:
            self.rows.remove(row)
        else:
            self._withdraw(row)

    @torch.no_grad()
    def step(self) -> list[Continuation]:
        while self.waiting and len(self.rows) < self.capacity:
            self.rows += self.waiting.popleft()
        rows = [row for row in self.rows if not row.stop_reason][: self.capacity]
        if rows:
            with self._inference():
                self._method(rows)
        return rows

    @cached_property
    def _method(self) -> Method:
        """The quickest way that agrees with a forward pass. Some models read their padding, or lose their state."""
        # `_recompute` is off by rounding alone, of which a model with large logits has much.
        allowed = max(TOLERANCE[self.hardware.dtype], 3 * self._gap(self._recompute))
        for method in (self._generate, self._generate_unpadded):
            try:
                if self._gap(method) <= allowed:
                    return method
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                log.debug("`generate` fails: %r", error)
        log.warning("Sampling without a cache, which is slow: with one, this model does not match its forward pass.")
        return self._recompute

    def _gap(self, method: Method) -> float:
        """For the worst of a few trial rows."""
        prompts = [[(7 * at + 5) % self.shape.vocabulary for at in range(length)] for length in (2, 2, 16)]
        rows = [Continuation(prompt, 4, 1.0, (at,)) for at, prompt in enumerate(prompts)]
        method(rows)
        gaps = []
        for row in rows:
            tokens = torch.tensor(row.prompt + row.tokens, device=self.hardware.device)
            logits = self.model(input_ids=tokens[None], use_cache=False).logits[0, len(row.prompt) - 1 : -1]
            wanted = logits.float().log_softmax(-1).gather(1, tokens[len(row.prompt) :, None])[:, 0]
            gaps.append((wanted.cpu() - torch.tensor(row.logprobs)).abs().mean())
        return torch.stack(gaps).max().item()

    def _generate(self, rows: list[Continuation]) -> None:
        device = self.hardware.device
        latest: dict[str, Tensor] = {}

        def choose(_ids: Tensor, scores: Tensor) -> Tensor:
            # The raw logits: a model's generation config may ask for penalties that would bend the distribution.
            return torch.full_like(scores, -torch.inf).scatter_(1, self._extend(rows, latest["logits"])[:, None], 0.0)

        def finished(*_: Tensor, **__: object) -> Tensor:
            return torch.tensor([bool(row.stop_reason) for row in rows], device=device)

        sequences = [torch.tensor(row.prompt + row.tokens) for row in rows]
        tokens = pad_sequence(sequences, batch_first=True, padding_value=-1, padding_side="left").to(device)
        stop_ids = sorted(self.stop_ids)
        config = GenerationConfig(
            do_sample=False,
            num_beams=1,
            use_cache=True,
            max_new_tokens=max(row.limit - len(row.tokens) for row in rows),
            eos_token_id=stop_ids,
            pad_token_id=stop_ids[0],
        )
        base = getattr(self.model, "get_base_model", lambda: self.model)()
        with base.register_forward_hook(lambda _module, _args, output: latest.update(logits=output.logits[:, -1])):
            self.model.generate(
                input_ids=tokens.clamp(min=0),
                attention_mask=(tokens >= 0).long(),
                generation_config=config,
                logits_processor=[choose],
                stopping_criteria=[finished],
            )

    def _generate_unpadded(self, rows: list[Continuation]) -> None:
        for _, alike in groupby(sorted(rows, key=_length), key=_length):
            self._generate(list(alike))

    def _recompute(self, rows: list[Continuation]) -> None:
        """Reads each row anew for every token. Padding follows the row, where a causal model cannot see it."""
        while rows := [row for row in rows if not row.stop_reason]:
            # Every position gets logits here, so few rows go through at a time.
            for some in (rows[at : at + 4] for at in range(0, len(rows), 4)):
                tokens = pad_sequence([torch.tensor(row.prompt + row.tokens) for row in some], batch_first=True)
                logits = self.model(input_ids=tokens.to(self.hardware.device), use_cache=False).logits
                self._extend(some, logits[range(len(some)), [_length(row) - 1 for row in some]])

    def _extend(self, rows: list[Continuation], logits: Tensor) -> Tensor:
        """Draws a token for each row, and adds it to those that still run."""
        device = self.hardware.device
        temperature = torch.tensor([row.temperature for row in rows], device=device, dtype=torch.float32)
        uniforms = torch.from_numpy(np.concatenate([row.uniforms(len(row.tokens), 1) for row in rows])).to(device)
        drawn = draw(logits, temperature, uniforms)
        for row, token, logprob, entropy in zip(rows, *(part.tolist() for part in drawn), strict=True):
            if not row.stop_reason:
                row.append(token, logprob, entropy, self.stop_ids)
        return drawn[0]

    @contextmanager
    def _inference(self) -> Iterator[None]:
        training, dtype = self.model.training, self.hardware.dtype
        self.model.eval()
        try:
            with (
                torch.autocast(self.hardware.device.type, dtype, enabled=dtype != torch.float32),
                fused_attention(self.hardware),
            ):
                yield
        finally:
            self.model.train(training)


def _length(row: Continuation) -> int:
    return len(row.prompt) + len(row.tokens)
