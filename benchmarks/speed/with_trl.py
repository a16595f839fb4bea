"""TRL's GRPOTrainer on the same work, with the same stopwatch."""

import warnings
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.speed.laps import Stopwatch
from benchmarks.speed.workloads import Workload, random_reward
from ponder.models.container import limit_threads
from ponder.models.memory import claimed, tune_allocator
from ponder.models.quantized import import_safely

GENERATORS = ("generate", "static", "continuous")


@dataclass(frozen=True)
class Setting:
    generator: str = "generate"
    checkpointing: bool = False
    batch: int = 8  # sequences in one backward pass

    @classmethod
    def parse(cls, text: str) -> "Setting":
        generator, checkpointing, batch = text.split(",")
        return cls(GENERATORS[GENERATORS.index(generator)], {"on": True, "off": False}[checkpointing], int(batch))

    def __str__(self) -> str:
        return f"{self.generator},{'on' if self.checkpointing else 'off'},{self.batch}"


def train(watch: Stopwatch, work: Workload, questions: list[str], folder: Path, setting: Setting) -> None:
    import_safely()  # before peft does
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import PrinterCallback, TrainerCallback, logging
    from trl import GRPOConfig, GRPOTrainer

    warnings.simplefilter("ignore", FutureWarning)
    logging.disable_progress_bar()
    tune_allocator(torch.device(work.device))
    limit_threads()
    torch.backends.cuda.enable_cudnn_sdp(False)  # as for ponder: it would plan anew for every length
    half, continuous = work.dtype == "bfloat16", setting.generator == "continuous"
    config = GRPOConfig(
        str(folder / "trl"),
        # Weights that train stay in float32, as ponder's masters do, except where TRL casts them anyway.
        model_init_kwargs={"dtype": "bfloat16" if half and (work.lora or continuous) else "float32"},
        bf16=half and not continuous,  # its continuous batching crashes under autocast
        use_cpu=work.device == "cpu",
        num_generations=work.group,
        per_device_train_batch_size=setting.batch,
        gradient_accumulation_steps=work.prompts * work.group // setting.batch,
        max_completion_length=work.max_tokens,
        gradient_checkpointing=setting.checkpointing,
        cache_implementation="static" if setting.generator == "static" else None,
        use_transformers_continuous_batching=continuous,
        # Room for every reply at once. Left alone, it would take most of the free memory.
        transformers_continuous_batching_config={"num_blocks": work.prompts * work.group * (work.max_tokens // 256 + 2)}
        | ({"max_batch_tokens": 512} if work.device == "cpu" else {"use_cuda_graph": True}),
        loss_type="grpo",
        beta=0.0,
        learning_rate=1e-6,
        max_steps=10**6,  # the referee ends the run
        shuffle_dataset=False,
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        report_to=[],
    )
    adapter = LoraConfig(r=work.lora, lora_alpha=2 * work.lora, target_modules="all-linear") if work.lora else None
    rows = [{"prompt": [{"role": "user", "content": question}]} for question in questions]
    trainer = GRPOTrainer(work.model, random_reward, config, Dataset.from_list(rows), peft_config=adapter)
    _hold_to_lengths(watch, trainer)

    class Laps(TrainerCallback):
        def on_step_begin(self, *_, **__):
            watch.start()

        def on_step_end(self, *_, **__):
            watch.stop()

    generate = watch.timed("sampling", trainer._generate_single_turn)

    def counted(prompts, *arguments, **options):
        wanted = sorted(watch.lengths or ())
        result = generate(prompts, *arguments, **options)
        if wanted and sorted(map(len, result[0])) != wanted:  # continuous batching only logs a failure
            raise RuntimeError("TRL's replies do not have the lengths that were asked for.")
        watch.replies += [(tuple(prompt), len(reply)) for prompt, reply in zip(prompts, result[0], strict=True)]
        return result

    trainer._generate_single_turn = counted
    trainer.compute_loss = watch.timed("backward", trainer.compute_loss)
    trainer.accelerator.backward = watch.timed("backward", trainer.accelerator.backward)
    torch.optim.AdamW.step = watch.timed("update", torch.optim.AdamW.step)
    trainer.add_callback(Laps())
    trainer.remove_callback(PrinterCallback)
    with claimed(torch.device(work.device), None):  # or a CPU's heap would keep all that TRL frees
        trainer.train()


def _hold_to_lengths(watch: Stopwatch, trainer) -> None:
    """Where the referee gives lengths, each reply ends there and no sooner."""
    from transformers import LogitsProcessorList
    from transformers.generation.continuous_batching import ContinuousBatchingManager

    stock, add = trainer.model.generate, ContinuousBatchingManager.add_request

    def generate(**inputs):
        if not watch.lengths:
            return stock(**inputs)
        prompts = inputs["input_ids"]
        last = prompts.new_tensor(watch.lengths) + prompts.shape[1] - 1
        stops = prompts.new_tensor(trainer.eos_token_ids)

        def end(ids, scores):
            scores[:, stops] = torch.where(ids.shape[1] >= last, 1e4, -1e4).to(scores.dtype)[:, None]
            return scores

        return stock(**inputs, logits_processor=LogitsProcessorList([end]))

    def add_request(manager, **request):
        held = {"max_new_tokens": watch.lengths.pop(), "eos_token_id": -1} if watch.lengths else {}
        return add(manager, **request | held)

    trainer.model.generate, ContinuousBatchingManager.add_request = generate, add_request
