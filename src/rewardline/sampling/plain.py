"""The sampler over transformers' `generate`: it serves every architecture, and is the fast one's oracle."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from rewardline.sampling.base import Continuation, Demand, Sampler
from rewardline.sampling.draw import draw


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
            self._generate(rows)
        return rows

    def _generate(self, rows: list[Continuation]) -> None:
        device, dtype = self.hardware.device, self.hardware.dtype
        temperature = torch.tensor([row.temperature for row in rows], device=device, dtype=torch.float32)
        latest: dict[str, Tensor] = {}

        def choose(_ids: Tensor, scores: Tensor) -> Tensor:
            # The raw logits: a model's generation config may ask for penalties that would bend the distribution.
            uniforms = torch.from_numpy(np.concatenate([row.uniforms(len(row.tokens), 1) for row in rows])).to(device)
            drawn = draw(latest["logits"], temperature, uniforms)
            for row, token, logprob, entropy in zip(rows, *(part.tolist() for part in drawn), strict=True):
                if not row.stop_reason:
                    row.append(token, logprob, entropy, self.stop_ids)
            return torch.full_like(scores, -torch.inf).scatter_(1, drawn[0][:, None], 0.0)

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
        training = self.model.training
        with (
            base.register_forward_hook(lambda _module, _args, output: latest.update(logits=output.logits[:, -1])),
            torch.autocast(device.type, dtype, enabled=dtype != torch.float32),
        ):
            self.model.eval().generate(
                input_ids=tokens.clamp(min=0),
                attention_mask=(tokens >= 0).long(),
                generation_config=config,
                logits_processor=[choose],
                stopping_criteria=[finished],
            )
        self.model.train(training)
