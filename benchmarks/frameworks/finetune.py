"""Fine-tunes a language model on folders of text files, with Hugging Face's Trainer."""

import argparse
from pathlib import Path

from torch.utils.data import Dataset
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)


class Documents(Dataset):
    def __init__(self, folder, tokenizer):
        self.paths = sorted(folder.glob("*.txt"))
        self.tokenizer = tokenizer

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.tokenizer(self.paths[index].read_text(), truncation=True, max_length=16)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="with the folders train and validation")
    parser.add_argument("output")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.eos_token
    trainer = Trainer(
        model=AutoModelForCausalLM.from_pretrained(options.model),
        args=TrainingArguments(
            output_dir=options.output,
            num_train_epochs=2,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            logging_steps=2,
            eval_strategy="epoch",
            report_to="none",
        ),
        train_dataset=Documents(options.data / "train", tokenizer),
        eval_dataset=Documents(options.data / "validation", tokenizer),
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
        processing_class=tokenizer,
    )
    trainer.train()  # it saves a checkpoint after the last step
    print("\nglobal_step", trainer.state.global_step)


if __name__ == "__main__":
    main()
