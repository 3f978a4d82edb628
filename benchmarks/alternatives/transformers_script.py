"""KL divergence, flips and perplexities of two language models, as a plain Transformers loop.

python transformers_script.py REFERENCE CANDIDATE TEXT WINDOW_COUNT DEVICE
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

CONTEXT = 512


@torch.no_grad()
def main(reference, candidate, text_path, window_count, device):
    dtype = torch.float32 if device == "cpu" else "auto"
    models = [
        AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
        for name in (reference, candidate)
    ]
    tokenizer = AutoTokenizer.from_pretrained(reference)
    token_ids = tokenizer(Path(text_path).read_text(), return_tensors="pt").input_ids.to(device)
    results = []
    for window in token_ids.split(CONTEXT, dim=1)[: int(window_count)]:
        p, q = (model(window).logits[0, :-1].float().log_softmax(-1) for model in models)
        divergence, is_flipped = (p.exp() * (p - q)).sum(-1), p.argmax(-1) != q.argmax(-1)
        nlls = (-values.gather(1, window[0, 1:, None])[:, 0] for values in (p, q))
        results.append(torch.stack([divergence, is_flipped, *nlls]))
    means = torch.cat(results, dim=1).mean(1)
    print(*means[:2].tolist(), *means[2:].exp().tolist())


if __name__ == "__main__":
    main(*sys.argv[1:])
