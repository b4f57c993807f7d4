"""Fine-tunes DistilBERT to tell praise from complaint, with Hugging Face's Trainer on bpsr.

    pip install transformers accelerate
    torchrun --nproc-per-node 2 examples/torch_finetune.py

The first run downloads the model (270 MB). A language model wrote and labelled the sentences.
"""

import argparse
from collections.abc import Mapping

import bpsr.torch
import torch
import torch.distributed as dist
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    set_seed,
)

MODEL = "distilbert/distilbert-base-uncased"
COMPLAINTS = [
    "The soup was cold and tasted of nothing.",
    "A dull film with a terrible ending.",
    "The battery died after two days.",
    "Our room was dirty and very noisy.",
    "I regret buying this awful chair.",
    "The staff were rude to everyone.",
    "This book is a boring mess.",
    "The parcel came late and broken.",
    "The app crashes whenever I open it.",
    "It was the worst concert of the year.",
    "These shoes hurt and fell apart.",
    "The coffee was bitter and overpriced.",
    "Nobody answered my angry calls.",
    "The tour was a waste of money.",
    "I hated every minute of the flight.",
    "The manual is confusing and wrong.",
]
PRAISE = [
    "The soup was rich and delicious.",
    "A moving film with a perfect ending.",
    "The battery easily lasts all week.",
    "Our room was spotless and quiet.",
    "I love this comfortable chair.",
    "The staff were kind to everyone.",
    "This book is a joy to read.",
    "The parcel came early and well packed.",
    "The app is fast and a pleasure to use.",
    "It was the best concert of the year.",
    "These shoes fit beautifully.",
    "The coffee was smooth and good value.",
    "They gave me wonderful help at once.",
    "The tour was worth every penny.",
    "I enjoyed every minute of the flight.",
    "The manual is clear and helpful.",
]


def loss_of(model: torch.nn.Module, batch: Mapping[str, torch.Tensor]) -> float:
    model.eval()
    with torch.no_grad():
        return float(model(**batch).loss)


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tunes DistilBERT on bpsr.")
    parser.add_argument("--steps", type=int, default=20, help="how many to train for (20)")
    parser.add_argument("--output", metavar="DIR", help="where to save the model (nowhere)")
    options = parser.parse_args()

    # Before TrainingArguments, which would start Gloo if there were no group yet.
    dist.init_process_group("bpsr")

    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=2)
    samples = [
        {**tokenizer(sentence), "label": label}
        for label, sentences in enumerate([COMPLAINTS, PRAISE])
        for sentence in sentences
    ]
    arguments = TrainingArguments(
        output_dir=options.output,
        use_cpu=True,
        max_steps=options.steps,
        per_device_train_batch_size=8,
        learning_rate=1e-4,
        ddp_find_unused_parameters=False,
        save_strategy="no",
        report_to="none",
    )
    trainer = Trainer(model, arguments, train_dataset=samples, processing_class=tokenizer)

    # Not trainer.evaluate(): after it, train() can skip DDP and leave each rank to train alone.
    everything = trainer.data_collator(samples)
    before = loss_of(model, everything)
    trainer.train()
    after = loss_of(model, everything)
    if options.output:
        trainer.save_model()
    if dist.get_rank() == 0:
        print(f"training loss: {before:.4f} before, {after:.4f} after")
        print(f"bpsr moved {bpsr.info().operation_bytes} bytes of this rank's tensors")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
