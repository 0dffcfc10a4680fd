"""TRL's SFTTrainer, on packed prompts and completions. Run: python examples/with_trl.py

Three lines differ from the stock recipe: two imports and the sampler.
"""

import tempfile

import datasets
import torch
import transformers
from trl import SFTConfig

import typicality
from digit_texts import HELD_OUT, LABELS, TRAIN, describe_digits, make_tokenizer
from typicality.torch.trl import SFTTrainer

if __name__ == "__main__":
    prompts = [f"{text} =" for text in describe_digits("a")]
    completions = [f" {label}" for label in LABELS]
    dataset = datasets.Dataset.from_dict({"prompt": prompts[TRAIN], "completion": completions[TRAIN]})
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=make_tokenizer(), pad_token="<pad>", eos_token="<end>", padding_side="left"
    )
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.1, **sizes)
    model = transformers.LlamaForCausalLM(config)
    with tempfile.TemporaryDirectory() as output_directory:
        args = SFTConfig(
            output_directory,
            num_train_epochs=3,
            packing=True,
            max_length=128,
            per_device_train_batch_size=6,
            learning_rate=0.01,
            bf16=False,
            use_cpu=True,
        )
        SFTTrainer(
            model,
            args,
            train_dataset=dataset,
            processing_class=tokenizer,
            sampler=typicality.AdaptiveSampler(typicality.build(prompts[TRAIN], encoder="tfidf"), 6),
        ).train()
    logits = model(**tokenizer(prompts[HELD_OUT], padding=True, return_tensors="pt")).logits
    answers = tokenizer.convert_ids_to_tokens(logits[:, -1].argmax(dim=1).tolist())
    print(f"held-out accuracy {(LABELS[HELD_OUT].astype(str) == answers).mean():.3f}")
