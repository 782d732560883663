"""What speculative decoding costs, on random weights, and how often drafts hold, on real ones.

python scripts/bench_speculation.py cost          # on an H100
python scripts/bench_speculation.py cost --models qwen2.5-7b --draft qwen2.5-0.5b
python scripts/bench_speculation.py acceptance    # SmolLM2, on any device
"""

import argparse
import gc
import os
import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.92")

import jaxlm
from jaxlm.engine.speculation.draft_model import DraftModel
from jaxlm.engine.speculation.lookup import Lookup
from jaxlm.engine.speculation.policy import Policy
from scripts import bench_jaxlm, shapes
from scripts.workloads import SHORT_RUN, Workload

MODEL, DRAFT = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["Why is the sky blue?", "Write a Python function that merges two sorted lists.", "Tell a short story."]
CODE = """def read_scores(path):
    scores = {}
    with open(path) as handle:
        for line in handle:
            name, value = line.strip().split(",")
            scores.setdefault(name, []).append(float(value))
    return {name: sum(values) / len(values) for name, values in scores.items()}
"""
LETTER = (
    "Thank you for you're order. It will leave our warehouse on Monday, and should arive within three working days. "
    "If nobody is at home, the driver will leave a card that explains how to collect the parcel from the nearest depot."
)
EDITS = [
    f"Rename the variable handle to file, and repeat the whole function:\n\n{CODE}",
    f"Correct the spelling, and repeat the whole text:\n\n{LETTER}",
]


def always_draft(policy: Policy, sequences: list[Any], lookahead: int, rows: int) -> dict[Any, int]:
    """In place of `Policy.counts`."""
    return {sequence: lookahead for sequence in sequences if sequence.max_length - sequence.length > lookahead + 1}


def step_ms(llm: jaxlm.LLM, workload: Workload) -> float:
    """For runs in which every step gives one token. The best of three, since a few percent matter here."""

    def seconds(prompts: list[list[int]], new_tokens: list[int]) -> float:
        start = time.perf_counter()
        [result] = llm.generate(prompts, bench_jaxlm.greedy(new_tokens))
        assert not result.acceptance_rate and [len(result.outputs[0].token_ids)] == new_tokens
        return time.perf_counter() - start

    return 1000 / workload.rate(seconds, llm.model.config.vocab_size, repeats=3)


def cost(name: str, config: shapes.Config, draft: shapes.Config | None, steps: int, contexts: list[int]) -> None:
    """With no `draft` model, lookup drafts."""
    model = bench_jaxlm.random_model(config, "auto")
    speculate = bench_jaxlm.random_model(draft, "auto") if draft else "ngram"
    options: Any = {"max_model_len": bench_jaxlm.CONTEXT_LIMIT, "kv_cache_bytes": 2 << 30, "generation_config": None}
    plain, drafting = jaxlm.LLM(model, **options), jaxlm.LLM(model, speculate=speculate, **options)
    drafter = DraftModel if draft else Lookup
    propose: Any = drafter.propose

    def wrong_guesses(self: Any, counts: dict[Any, int]) -> dict[Any, list[int]]:
        """The drafter still does its work. The guesses differ, so that each chooses its own experts."""
        propose(self, counts)
        return {sequence: list(range(7, 7 + count)) for sequence, count in counts.items()}

    with mock.patch.object(drafter, "propose", wrong_guesses):
        for context in contexts:
            workload = Workload("decode1", [context], [SHORT_RUN + steps])
            base = step_ms(plain, workload)
            with mock.patch.object(Policy, "counts", always_draft):
                checking = step_ms(drafting, workload)
            failing = step_ms(drafting, workload)
            print(
                f"{name}, {context} tokens: a plain step {base:.2f} ms; with 4 drafts {checking / base:.3f} times "
                f"that; with drafts that always fail, and backing off, {failing / base:.3f}",
                flush=True,
            )


def acceptance() -> None:
    model, draft = jaxlm.load(MODEL), jaxlm.load(DRAFT)
    cases = [
        ("draft model", draft, QUESTIONS, 0),
        ("draft model", draft, QUESTIONS, 0.8),
        ("lookup", "ngram", EDITS, 0),
    ]
    for name, speculate, texts, temperature in cases:
        params = jaxlm.SamplingParams(temperature=temperature, max_tokens=96, seed=0)
        options: Any = {"max_model_len": 512, "enable_prefix_caching": False, "generation_config": None}
        with jaxlm.LLM(model, **options) as plain, jaxlm.LLM(model, speculate=speculate, **options) as drafting:
            with mock.patch.object(Policy, "counts", always_draft):
                forced, _ = _replies(drafting, texts, params)
            for llm in plain, drafting:  # compiles
                _replies(llm, texts, params)
            (expected, base), (actual, seconds) = _replies(plain, texts, params), _replies(drafting, texts, params)
        drafted, accepted = sum(o.num_drafted_tokens for o in forced), sum(o.num_accepted_tokens for o in forced)
        tokens = sum(len(output.token_ids) for output in forced)
        same = all(a.token_ids == b.token_ids == c.token_ids for a, b, c in zip(actual, forced, expected, strict=True))
        print(
            f"{name}, temperature {temperature}: {accepted} of {drafted} drafts held, "
            f"{tokens / (tokens - accepted):.2f} tokens a step; by default {base / seconds:.2f} times as fast; "
            f"the same tokens: {same}",
            flush=True,
        )


def _replies(llm: jaxlm.LLM, texts: list[str], params: jaxlm.SamplingParams) -> tuple[list[Any], float]:
    start = time.perf_counter()
    outputs = [llm.chat([{"role": "user", "content": text}], params)[0].outputs[0] for text in texts]
    return outputs, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["cost", "acceptance"])
    parser.add_argument("--models", nargs="+", choices=shapes.PUBLISHED, default=shapes.TUNED)
    parser.add_argument("--draft", choices=shapes.PUBLISHED, help="time this draft model in place of lookup")
    parser.add_argument("--contexts", nargs="+", type=int, default=[128, 4000])
    parser.add_argument("--steps", type=int, default=128)
    parser.add_argument("--shrink", action="store_true", help="tiny models, to try the script on a CPU")
    arguments = parser.parse_args()
    if arguments.what == "acceptance":
        return acceptance()

    def config(name: str) -> shapes.Config:
        return shapes.shrunk(shapes.benchmark_config(name)) if arguments.shrink else shapes.benchmark_config(name)

    for name in arguments.models:
        cost(name, config(name), arguments.draft and config(arguments.draft), arguments.steps, arguments.contexts)
        gc.collect()


if __name__ == "__main__":
    main()
