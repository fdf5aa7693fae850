"""usage: python scripts/embed_clinc.py CLINC_DATA_DIR OUTPUT_DIR

Turns CLINC150 (Larson et al. 2019) into {train,val,test}.npz for data=arrays. It needs transformers.
In alphabetical order, six domains are for training, two for validation and two for the test."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

MODEL, BATCH = "sentence-transformers/all-MiniLM-L6-v2", 50


@torch.inference_mode()
def main(source: Path, output: Path) -> None:
    data, domains = (json.loads((source / name).read_bytes()) for name in ("data_full.json", "domains.json"))
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL).eval()
    names = sorted(domains)
    output.mkdir(parents=True)
    for split, own in {"train": names[:6], "val": names[6:8], "test": names[8:]}.items():
        intents = {intent for domain in own for intent in domains[domain]}
        rows = [row for part in ("train", "val", "test") for row in data[part] if row[1] in intents]
        texts, labels = zip(
            *sorted(rows, key=lambda row: len(row[0])), strict=True
        )  # so that batches need little padding
        vectors = []
        for start in range(0, len(texts), BATCH):
            tokens = tokenizer(list(texts[start : start + BATCH]), padding=True, return_tensors="pt")
            summed = (model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1)
            vectors.append(torch.nn.functional.normalize(summed).numpy())
        np.savez(output / f"{split}.npz", features=np.concatenate(vectors), labels=np.array(labels))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*map(Path, sys.argv[1:]))
